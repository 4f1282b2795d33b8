#pragma once

namespace guardbit::detail {

/// If this thread is a helper of `parallel_for`, it brings what lies from here on into its cache
/// while it waits for the next loop. The memory need not exist.
void fetch_when_idle(const void* address);

}  // namespace guardbit::detail
