#include "engine/device.h"
#include "engine/error.h"

namespace guardbit {

Device& open_device(std::string_view name) {
  if (name != "cpu") refuse("this build has no device \"{}\". Use cpu.", name);
  return cpu();
}

}  // namespace guardbit
