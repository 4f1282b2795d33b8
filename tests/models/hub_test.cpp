#include "models/hub/hub.h"

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <catch2/catch.hpp>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include "tests/support/refusal.h"
#include "tests/support/scratch.h"

namespace guardbit {
namespace {

using Catch::Contains;
using testing::refusal;

constexpr std::string_view commit = "0123456789abcdef0123456789abcdef01234567";

// Answers HTTP requests on loopback, one at a time, and keeps their text.
class Server {
 public:
  using Handler = std::function<std::string(const std::string& request)>;

  explicit Server(Handler handler) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(socket_, generic, size) != 0 || listen(socket_, 8) != 0 ||
        getsockname(socket_, generic, &size) != 0) {
      fail("cannot listen on loopback");
    }
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this, handler = std::move(handler)] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; close(client)) {
        serve(client, handler);
      }
    });
  }
  ~Server() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  const std::string& url() const { return url_; }
  std::string take_requests() {
    const std::lock_guard lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  void serve(int client, const Handler& handler) {
    std::string request;
    for (char byte = 0; !request.ends_with("\r\n\r\n") && read(client, &byte, 1) == 1;) {
      request += byte;
    }
    const std::lock_guard lock(mutex_);
    requests_ += request;
    std::string response = handler(request);
    if (request.starts_with("HEAD")) response.resize(response.find("\r\n\r\n") + 4);
    send(client, response.data(), response.size(), MSG_NOSIGNAL);
  }

  int socket_;
  std::string url_;
  std::mutex mutex_;
  std::string requests_;
  std::thread thread_;
};

std::string respond(int status, const std::string& headers, const std::string& body = "") {
  return fmt::format("HTTP/1.1 {} -\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status,
                     body.size(), headers, body);
}

std::string digest(const EVP_MD* kind, const std::string& bytes) {
  std::vector<uint8_t> hash(EVP_MD_get_size(kind));
  EVP_Digest(bytes.data(), bytes.size(), hash.data(), nullptr, kind, nullptr);
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

// A hub with the model owner/name. Like the real one, it redirects to itself for small files and to
// another host for weights.
class Hub {
 public:
  Hub() {
    for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN",
                             "TRANSFORMERS_OFFLINE", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
                             "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home.path().c_str(), 1);
    setenv("HF_ENDPOINT", site.url().c_str(), 1);
    setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1", 1);
    setenv("no_proxy", "127.0.0.1", 1);
    for (int i = 0; i < 1000; ++i) weights += static_cast<char>(i * 7);
    files["model.safetensors"] = weights;
  }

  fs::path cached(const std::string& path) const { return home / "hub/models--owner--name" / path; }
  fs::path snapshot() const { return cached("snapshots") / commit; }
  fs::path weights_blob() const { return cached("blobs") / digest(EVP_sha256(), weights); }

  void fail_with(int status, int times, const std::string& headers = "") {
    fault_headers = headers;
    site_status = status;
    faults_left = times;
  }

  testing::Scratch home;
  std::string weights;
  std::map<std::string, std::string> files{{"config.json", "hello\n"}, {"tokenizer.json", "{}"}};
  std::string announced_commit{commit};
  std::atomic<int> site_status = 0, faults_left = 0;
  std::string fault_headers;
  std::atomic<size_t> storage_ends_at = SIZE_MAX;
  std::atomic<bool> storage_has_ranges = true;
  std::atomic<bool> storage_flips_a_bit = false;
  Server storage{[this](const std::string& request) { return answer_storage(request); }};
  Server site{[this](const std::string& request) { return answer_site(request); }};

 private:
  static fs::path path_of(const std::string& request) {
    std::string method, path;
    std::istringstream(request) >> method >> path;
    return path;
  }

  std::string answer_site(const std::string& request) {
    if (faults_left-- > 0) return respond(site_status, fault_headers);
    const std::string origin = "X-Repo-Commit: " + announced_commit + "\r\n";
    if (request.find("no-such-branch") != request.npos) {
      return respond(404, "X-Error-Code: RevisionNotFound\r\n");
    }
    const std::string name = path_of(request).filename();
    if (!files.contains(name)) return respond(404, origin + "X-Error-Code: EntryNotFound\r\n");
    const std::string& bytes = files.at(name);
    if (name.ends_with(".safetensors")) {
      return respond(302, origin + fmt::format("Location: {}/{}\r\nX-Linked-Size: {}\r\n"
                                               "X-Linked-Etag: \"{}\"\r\n",
                                               storage.url(), name, bytes.size(),
                                               digest(EVP_sha256(), bytes)));
    }
    if (path_of(request).parent_path() != "/small") {
      return respond(307, "Location: /small/" + name + "\r\n", "moved");
    }
    const std::string blob = fmt::format("blob {}", bytes.size()) + '\0' + bytes;
    return respond(200, origin + "ETag: W/\"" + digest(EVP_sha1(), blob) + "\"\r\n", bytes);
  }

  std::string answer_storage(const std::string& request) {
    std::string bytes = files.at(path_of(request).filename());
    if (storage_flips_a_bit) bytes[0] ^= 1;
    const size_t size = bytes.size(), range = request.find("Range: bytes=");
    const bool is_partial = storage_has_ranges && range != request.npos;
    const size_t from = is_partial ? std::stoul(request.substr(range + 13)) : 0;
    std::string response =
        is_partial
            ? respond(206, fmt::format("Content-Range: bytes {}-{}/{}\r\n", from, size - 1, size),
                      bytes.substr(from))
            : respond(200, "", bytes);
    response.resize(response.size() - (size - std::min<size_t>(size, storage_ends_at)));
    return response;
  }
};

fs::path fetch(Fetch what = Fetch::all) { return fetch_model("owner/name", what); }

TEST_CASE("a hub id is one or two plain names") {
  for (const char* id : {"gpt2", "Qwen/Qwen2.5-0.5B", "a_b/c"}) CHECK(is_hub_id(id));
  for (const char* id :
       {"", "/a", "a/", "a/b/c", "../a", "a/..", "./a", "a--b/c", "a b", "a/b?c", "a\\b", "é"}) {
    CHECK(!is_hub_id(id));
  }
  const Hub hub;
  CHECK_THAT(refusal([] { fetch_model("../a", Fetch::all); }), Contains("not a hub id"));
}

TEST_CASE("a model lands in the standard cache, and a warm cache needs no request") {
  Hub hub;
  CHECK(fetch(Fetch::config) == hub.snapshot());
  CHECK(!fs::exists(hub.snapshot() / "tokenizer.json"));
  CHECK(read_file(hub.cached("refs/main")) == commit);
  // What `git hash-object` gives for "hello\n".
  CHECK(fs::read_symlink(hub.snapshot() / "config.json") ==
        "../../blobs/ce013625030ba8dba906f756967f9e9ca394464a");

  fetch(Fetch::tokenizer);
  CHECK(read_file(hub.snapshot() / "tokenizer.json") == "{}");
  CHECK(fs::exists(hub.cached(".no_exist") / commit / "tokenizer_config.json"));
  CHECK(!fs::exists(hub.snapshot() / "model.safetensors"));

  CHECK(read_file(fetch() / "model.safetensors") == hub.weights);
  hub.site.take_requests();
  CHECK(fetch() == hub.snapshot());
  CHECK(hub.site.take_requests().empty());
}

TEST_CASE("offline, only the cache is used") {
  Hub hub;
  setenv("HF_HUB_OFFLINE", "Yes", 1);
  CHECK_THAT(refusal([] { fetch(); }), Contains("HF_HUB_OFFLINE") && Contains("config.json"));

  setenv("HF_HUB_CACHE", (hub.home / "other").c_str(), 1);
  const std::string model = "other/models--owner--name/";
  const std::string snapshot = model + "snapshots/" + std::string(commit);
  hub.home.write(model + "refs/main", commit);
  for (const auto& [name, bytes] : hub.files)
    hub.home.write((fs::path(snapshot) / name).string(), bytes);
  CHECK(fetch() == hub.home / snapshot);
  CHECK(hub.site.take_requests().empty());
}

TEST_CASE("the token goes to the hub, and not to the host that it redirects to") {
  Hub hub;
  hub.home.write("token", "made-up\n");
  fetch();
  CHECK_THAT(hub.site.take_requests(), Contains("Authorization: Bearer made-up\r\n"));
  CHECK_THAT(hub.storage.take_requests(), Contains("GET") && !Contains("made-up"));
}

TEST_CASE("a cut download is not used, and the next call carries on from the cut") {
  Hub hub;
  hub.storage_ends_at = 400;
  CHECK_THROWS_WITH(fetch(), Contains("model.safetensors") && Contains("byte 400 of 1000"));
  CHECK(!fs::exists(hub.snapshot() / "model.safetensors"));
  CHECK(!fs::exists(hub.weights_blob()));

  hub.storage_ends_at = SIZE_MAX;
  hub.storage.take_requests();
  SECTION("from a server with ranges") {}
  SECTION("from a server without") { hub.storage_has_ranges = false; }
  SECTION("even if the first part has gone bad") {
    write_file(hub.weights_blob().string() + ".incomplete", std::string(400, 'x'));
  }
  CHECK(read_file(fetch() / "model.safetensors") == hub.weights);
  CHECK_THAT(hub.storage.take_requests(), Contains("Range: bytes=400-"));
}

TEST_CASE("a damaged download is thrown away") {
  Hub hub;
  hub.storage_flips_a_bit = true;
  CHECK_THROWS_WITH(fetch(), Contains("model.safetensors") && Contains("checksum"));
  CHECK(!fs::exists(hub.weights_blob()));
  hub.storage_flips_a_bit = false;
  CHECK(read_file(fetch() / "model.safetensors") == hub.weights);
}

TEST_CASE("shards come from the index, and only from the model's own folder") {
  Hub hub;
  hub.files.erase("model.safetensors");
  hub.files["1.safetensors"] = "one";
  const auto add_index = [&](const std::string& second) {
    hub.files["model.safetensors.index.json"] =
        R"({"weight_map": {"a": "1.safetensors", "b": ")" + second + "\"}}";
  };
  SECTION("two shards") {
    add_index("2.safetensors");
    hub.files["2.safetensors"] = "two";
    CHECK(read_file(fetch() / "1.safetensors") == "one");
    hub.site.take_requests();
    CHECK(read_file(fetch() / "2.safetensors") == "two");
    CHECK(hub.site.take_requests().empty());
  }
  SECTION("a missing shard") {
    add_index("2.safetensors");
    CHECK_THAT(refusal([] { fetch(); }), Contains("lacks 2.safetensors"));
  }
  SECTION("a path") {
    add_index("../2.safetensors");
    CHECK_THAT(refusal([] { fetch(); }), Contains("../2.safetensors") && Contains("own folder"));
  }
  SECTION("no safetensors") {
    CHECK_THAT(refusal([] { fetch(); }), Contains("neither"));
  }
}

TEST_CASE("a refusal or a fault of the hub is explained, and leaves nothing in the cache") {
  Hub hub;
  hub.fail_with(401, 1, "X-Error-Code: GatedRepo\r\nX-Error-Message: Your request is pending.\r\n");
  CHECK_THAT(refusal([] { fetch(); }),
             Contains("owner/name") && Contains("HF_TOKEN") && Contains("request is pending"));
  hub.fail_with(404, 1);
  CHECK_THAT(refusal([] { fetch(); }), Contains("owner/name") && Contains("spelling"));
  hub.fail_with(503, 6, "Retry-After: 0\r\n");
  CHECK_THROWS_WITH(fetch(), Contains("HTTP 503"));
  hub.announced_commit = "../elsewhere";
  CHECK_THROWS_WITH(fetch(), Contains("no usable commit"));
  CHECK(fs::is_empty(hub.home.path()));
}

TEST_CASE("a busy hub is asked again, when it says") {
  Hub hub;
  const int status = GENERATE(408, 429, 500, 502, 503, 504);
  hub.fail_with(status, 5, status == 429 ? "RateLimit: \"api\";r=0;t=0\r\n" : "Retry-After: 0\r\n");
  CHECK(read_file(fetch() / "model.safetensors") == hub.weights);
}

TEST_CASE("only the hub's own word marks a file as missing") {
  Hub hub;
  hub.files["tokenizer_config.json"] = "{}";
  fetch(Fetch::config);
  hub.fail_with(404, 1, GENERATE("", "X-Error-Code: EntryNotFound\r\n"));
  CHECK(!fs::exists(fetch(Fetch::tokenizer) / "tokenizer_config.json"));
  CHECK(!fs::exists(hub.cached(".no_exist") / commit / "tokenizer_config.json"));
  CHECK(fs::exists(fetch(Fetch::tokenizer) / "tokenizer_config.json"));
}

TEST_CASE("what another tool left out of the cache is fetched, if the hub answers") {
  Hub hub;
  hub.files["chat_template.jinja"] = hub.files["generation_config.json"] = "{}";
  fetch();
  fs::remove(hub.snapshot() / "chat_template.jinja");
  fs::remove(hub.snapshot() / "generation_config.json");
  hub.fail_with(503, 1);
  CHECK(!fs::exists(fetch() / "chat_template.jinja"));
  CHECK(fs::exists(fetch() / "chat_template.jinja"));
  CHECK(fs::exists(hub.snapshot() / "generation_config.json"));
}

TEST_CASE("a revision is a branch, a tag or a commit") {
  Hub hub;
  CHECK(fetch_model("owner/name@refs/pr/1", Fetch::config) == hub.snapshot());
  CHECK_THAT(hub.site.take_requests(), Contains("/resolve/refs%2Fpr%2F1/config.json"));
  CHECK(read_file(hub.cached("refs/refs/pr/1")) == commit);
  CHECK(fetch_model("owner/name@" + std::string(commit), Fetch::config) == hub.snapshot());
  CHECK(hub.site.take_requests().empty());
  CHECK(!fs::exists(hub.cached("refs/main")));
  CHECK_THAT(refusal([] { fetch_model("owner/name@no-such-branch", Fetch::config); }),
             Contains("no revision \"no-such-branch\""));
  for (const char* id : {"a/b@", "a/b@../c", "a/b@c@d", "a/b@/c", "a/b@c /d"})
    CHECK(!is_hub_id(id));
}

TEST_CASE("an adapter is fetched with its tokenizer") {
  Hub hub;
  hub.files = {{"adapter_config.json", "{}"}, {"tokenizer.json", "{}"}};
  CHECK_THAT(refusal([] { fetch_adapter("owner/name"); }), Contains("adapter_model.safetensors"));
  fs::remove_all(hub.cached(""));
  hub.files["adapter_model.safetensors"] = hub.weights;
  CHECK(fetch_adapter("owner/name") == hub.snapshot());
  for (const auto& [name, bytes] : hub.files) CHECK(read_file(hub.snapshot() / name) == bytes);
  hub.site.take_requests();
  fetch_adapter("owner/name");
  CHECK(hub.site.take_requests().empty());
}

TEST_CASE("several at once can fill a cold cache") {
  const Hub hub;
  for (int trial = 0; trial < 10; ++trial) {
    fs::remove_all(hub.cached(""));
    std::vector<std::future<std::string>> readers(4);
    for (auto& reader : readers) {
      reader = std::async([] { return read_file(fetch() / "model.safetensors"); });
    }
    for (auto& reader : readers) CHECK(reader.get() == hub.weights);
  }
}

TEST_CASE("a password in the endpoint is in no message") {
  Hub hub;
  setenv("HF_ENDPOINT", ("http://me:secret@" + hub.site.url().substr(7)).c_str(), 1);
  hub.fail_with(GENERATE(401, 400), 1);
  CHECK_THROWS_WITH(fetch(), Contains(hub.site.url()) && !Contains("secret"));
}

}  // namespace
}  // namespace guardbit
