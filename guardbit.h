#pragma once

// Guardbit's C++ interface: what these headers declare, outside `guardbit::detail`. Whatever else
// they include is internal. docs/reference/cpp.md is the guide.

#include "dist/job.h"
#include "engine/apply.h"
#include "engine/context.h"
#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/formats/quantise.h"
#include "engine/module.h"
#include "engine/parallel.h"
#include "engine/recipe.h"
#include "engine/tape.h"
#include "engine/tensor.h"
#include "lab/diagnose/diagnose.h"
#include "ops/layers.h"
#include "ops/linear.h"
#include "ops/ops.h"
#include "ops/transformer.h"
#include "train/optimizers/optimizer.h"
#include "train/replay.h"
#include "train/train.h"
