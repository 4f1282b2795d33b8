#include "tests/dist/ranks.h"

namespace guardbit::testing {

const Group& world() { return hosts(); }
Device& rank_device() { return cpu(); }

}  // namespace guardbit::testing
