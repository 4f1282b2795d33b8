#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace guardbit::detail {

struct HttpResponse {
  /// Why the transfer broke off, if it did. The body may have arrived in part.
  std::string error;
  bool was_dropped = false;
  long status = 0;
  /// Names are in lower case.
  std::map<std::string, std::string, std::less<>> headers;

  std::string header(std::string_view name) const;
};

/// Requests to one site, and to the hosts that it redirects to.
struct HttpClient {
  /// The token goes only to URLs with this one's scheme, host and port.
  std::string site;
  std::string token;
  /// Empty for the system's certificates.
  std::string certificate_file;
  /// How long a connection may stay silent.
  long timeout_seconds = 30;
  /// How often to ask again after a dropped connection, or an answer that says to try later.
  int retries = 5;

  /// `site` without a user name and password, for messages.
  std::string public_site() const;

  /// Follows redirects within the site, and returns one that leaves it.
  HttpResponse head(const std::string& url) const;

  /// Asks for the bytes from `from` on, and follows any redirect. `receive` gets each piece with
  /// its offset, which starts at 0 if the server ignores the range.
  using Receiver = std::function<void(uint64_t offset, std::string_view bytes)>;
  HttpResponse get(const std::string& url, uint64_t from, const Receiver& receive) const;
};

}  // namespace guardbit::detail
