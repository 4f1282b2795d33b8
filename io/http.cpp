#include "io/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <exception>
#include <memory>
#include <optional>
#include <thread>

#include "engine/error.h"

namespace guardbit::detail {
namespace {

constexpr int redirect_limit = 10;

// Scheme, host and port, or nothing for a malformed URL.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parts(curl_url(), curl_url_cleanup);
  if (curl_url_set(parts.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  std::string origin;
  for (const CURLUPart which : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* part = nullptr;
    if (curl_url_get(parts.get(), which, &part, CURLU_DEFAULT_PORT) != CURLUE_OK) return {};
    origin.append(part).append(" ");
    curl_free(part);
  }
  return origin;
}

bool is_within(const std::string& site, const std::string& url) {
  const std::string origin = origin_of(url);
  return !origin.empty() && origin == origin_of(site);
}

// One request, without redirects. HEAD if there is no receiver.
class Transfer {
 public:
  Transfer(const HttpClient& client, const std::string& url, uint64_t from,
           const HttpClient::Receiver* receive)
      : receive_(receive), from_(from) {
    if (!curl_) fail("cannot start libcurl");
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_USERAGENT, "guardbit");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, std::min(client.timeout_seconds, 30L));
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, client.timeout_seconds);
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_NOBODY, receive == nullptr ? 1L : 0L);
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_WRITEDATA, this);
    if (from > 0) set(CURLOPT_RANGE, fmt::format("{}-", from).c_str());
    if (!client.certificate_file.empty()) set(CURLOPT_CAINFO, client.certificate_file.c_str());
    if (!client.token.empty() && is_within(client.site, url)) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, client.token.c_str());
    }
  }

  HttpResponse run() {
    const CURLcode code = curl_easy_perform(curl_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    const bool dropped = code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR;
    HttpResponse response{.was_dropped = dropped && received_ == 0, .status = status()};
    if (code != CURLE_OK) response.error = error_[0] ? error_.data() : curl_easy_strerror(code);
    for (curl_header* header = nullptr;
         (header = curl_easy_nextheader(curl_.get(), CURLH_HEADER, -1, header)) != nullptr;) {
      std::string name = header->name;
      for (char& letter : name) letter = static_cast<char>(std::tolower(uint8_t(letter)));
      response.headers[name] = header->value;
    }
    return response;
  }

  // The absolute URL, or nothing if the response was no redirect.
  std::string redirect() const {
    const char* url = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &url);
    return url == nullptr ? "" : url;
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  long status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  // An exception must not unwind through libcurl.
  static size_t on_body(char* bytes, size_t /*one*/, size_t size, void* transfer) {
    Transfer& self = *static_cast<Transfer*>(transfer);
    const long status = self.status();
    if (status != 200 && status != 206) return size;
    try {
      (*self.receive_)((status == 206 ? self.from_ : 0) + self.received_, {bytes, size});
    } catch (...) {
      self.thrown_ = std::current_exception();
      return 0;
    }
    self.received_ += size;
    return size;
  }

  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
  const HttpClient::Receiver* receive_;
  uint64_t from_;
  uint64_t received_ = 0;
  std::exception_ptr thrown_;
};

HttpResponse follow(const HttpClient& client, std::string url, uint64_t from,
                    const HttpClient::Receiver* receive) {
  for (int hop = 0; hop <= redirect_limit; ++hop) {
    Transfer transfer(client, url, from, receive);
    HttpResponse response = transfer.run();
    url = transfer.redirect();
    if (url.empty() || (receive == nullptr && !is_within(client.site, url))) return response;
  }
  return {.error = "too many redirects"};
}

// The seconds that the server asks for: as `Retry-After: 7`, or in `RateLimit: "api";r=0;t=7`.
std::optional<long> wait_asked(const HttpResponse& response) {
  constexpr std::string_view spent = "r=0;t=";
  std::string text = response.header("ratelimit");
  std::erase(text, ' ');
  const size_t at = text.find(spent);
  text = at != text.npos ? text.substr(at + spent.size()) : response.header("retry-after");
  long seconds = 0;
  const bool is_number =
      std::from_chars(text.data(), text.data() + text.size(), seconds).ec == std::errc();
  return is_number ? std::optional(seconds) : std::nullopt;
}

// The statuses and the waits are huggingface_hub's.
HttpResponse persist(const HttpClient& client, const std::string& url, uint64_t from,
                     const HttpClient::Receiver* receive) {
  constexpr std::array passing{408L, 429L, 500L, 502L, 503L, 504L};
  constexpr long longest_wait = 600;
  for (int retry = 0;; ++retry) {
    HttpResponse response = follow(client, url, from, receive);
    const bool may_pass =
        response.was_dropped || std::count(passing.begin(), passing.end(), response.status) > 0;
    const long seconds = wait_asked(response).value_or(std::min(1L << retry, 8L));
    if (!may_pass || retry == client.retries || seconds > longest_wait) return response;
    std::fputs(fmt::format("{} {}. Trying again in {} s.\n", client.public_site(),
                           response.was_dropped ? "dropped the connection"
                                                : fmt::format("answered HTTP {}", response.status),
                           seconds)
                   .c_str(),
               stderr);
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  }
}

}  // namespace

std::string HttpClient::public_site() const {
  const size_t scheme = site.find("://"), start = scheme == site.npos ? 0 : scheme + 3;
  const size_t at = site.rfind('@');
  return at == site.npos || at < start ? site : site.substr(0, start) + site.substr(at + 1);
}

std::string HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpResponse HttpClient::head(const std::string& url) const {
  return persist(*this, url, 0, nullptr);
}

HttpResponse HttpClient::get(const std::string& url, uint64_t from, const Receiver& receive) const {
  return persist(*this, url, from, &receive);
}

}  // namespace guardbit::detail
