#include "models/hub.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "models/download.h"
#include "models/json.h"
#include "models/unicode.h"

namespace guardbit {
namespace {

using detail::HttpResponse;

// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  const auto yes = {"1", "on", "yes", "true"};
  return std::any_of(yes.begin(), yes.end(),
                     [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& otherwise) {
  const std::string path = variable(names, otherwise);
  return path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

fs::path hub_home() {
  return path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
}

std::optional<uint64_t> to_number(std::string_view text) {
  uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) return {};
  return number;
}

std::string read_token() {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_variable({"HF_TOKEN_PATH"}, hub_home() / "token");
  if (token.empty() && fs::exists(file)) token = read_file(file, 1 << 16);
  std::erase_if(token, [](uint8_t byte) { return byte <= ' '; });
  return token;
}

detail::HttpClient make_client() {
  std::string site = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (site.ends_with('/')) site.pop_back();
  const uint64_t timeout = to_number(variable({"HF_HUB_DOWNLOAD_TIMEOUT"})).value_or(30);
  return {.site = site,
          .token = read_token(),
          .certificate_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
          .timeout_seconds = static_cast<long>(std::clamp<uint64_t>(timeout, 1, 3600))};
}

// The hub's answers become file names, so they are checked like any other input.
bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

// Safe as one part of a path or of a URL.
bool is_plain_name(std::string_view name) {
  const auto is_word = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  };
  return !name.empty() && name.size() <= 96 && is_word(name.front()) && is_word(name.back()) &&
         name.find("..") == name.npos && name.find("--") == name.npos &&
         std::all_of(name.begin(), name.end(),
                     [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

fs::path with_folder(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) {
    fail("cannot make {}: {}. Set HF_HOME to a folder that you can write to.",
         file.parent_path().string(), error.message());
  }
  return file;
}

// One model in the cache. All its files come from one commit: the one cached, else today's main.
class Repository {
 public:
  explicit Repository(std::string id)
      : id_(std::move(id)),
        cache_(path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub")),
        name_("models--" + id_),
        is_offline_(is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
    if (const size_t slash = name_.find('/'); slash != name_.npos) name_.replace(slash, 1, "--");
    if (const fs::path ref = folder() / "refs/main"; fs::exists(ref)) {
      commit_ = read_file(ref, 1 << 16).substr(0, 40);
      if (!is_hex(commit_, 40)) commit_.clear();
    }
  }

  const std::string& id() const { return id_; }
  fs::path snapshot() const { return folder() / "snapshots" / commit_; }

  bool has(const std::string& file) const {
    return !commit_.empty() && fs::exists(snapshot() / file);
  }

  // Whether the cache holds the file, or a record that the model has none.
  bool knows(const std::string& file) const {
    return has(file) || (!commit_.empty() && fs::exists(absence_mark(file)));
  }

  // Whether the model has the file, which is then in the snapshot.
  bool fetch(const std::string& file) {
    if (knows(file)) return has(file);
    if (is_offline_) {
      refuse(
          "{} of {} is not in the cache at {}, and HF_HUB_OFFLINE forbids a download. Unset it, "
          "or name a model folder.",
          file, id_, cache_.string());
    }
    const detail::HttpClient client = make_client();
    const HttpResponse response = client.head(url(client, file));
    if (!is_offered(response, client, file)) {
      if (!commit_.empty()) write_file(with_folder(absence_mark(file)), "");
      return false;
    }
    store(response, client, file);
    return true;
  }

  void fetch_unless_offline(const std::string& file) {
    if (!is_offline_) fetch(file);
  }

 private:
  fs::path folder() const { return cache_ / name_; }
  fs::path absence_mark(const std::string& file) const {
    return folder() / ".no_exist" / commit_ / file;
  }

  std::string url(const detail::HttpClient& client, const std::string& file) const {
    return fmt::format("{}/{}/resolve/{}/{}", client.site, id_, commit_.empty() ? "main" : commit_,
                       file);
  }

  bool is_offered(const HttpResponse& response, const detail::HttpClient& client,
                  const std::string& file) const {
    if (!response.error.empty()) {
      fail("cannot reach {} for {} of {}: {}. Check the network, or name a model folder.",
           client.site, file, id_, response.error);
    }
    const std::string code = response.header("x-error-code");
    if (response.status == 401 || response.status == 403 || code == "RepoNotFound") {
      refuse(
          "{} is not a folder here, and {} does not give out a model of that name (HTTP {}). "
          "Check the spelling. For a gated or private model, accept its terms on the hub and "
          "set HF_TOKEN.",
          id_, client.site, response.status);
    }
    if (code == "RevisionNotFound" && !commit_.empty()) {
      refuse("the hub no longer has the cached commit {} of {}. Delete {} to start again.", commit_,
             id_, folder().string());
    }
    if (response.status >= 400 && response.status != 404) {
      fail("{} answered HTTP {} for {} of {}. Try again later.", client.site, response.status, file,
           id_);
    }
    return response.status != 404;
  }

  void store(const HttpResponse& response, const detail::HttpClient& client,
             const std::string& file) {
    // The X-Linked headers describe the file that a redirect leads to.
    std::string checksum = response.header("x-linked-etag");
    if (checksum.empty()) checksum = response.header("etag");
    if (checksum.starts_with("W/")) checksum.erase(0, 2);
    std::erase(checksum, '"');
    auto size = to_number(response.header("x-linked-size"));
    if (!size && response.status == 200) size = to_number(response.header("content-length"));
    const std::string commit = commit_.empty() ? response.header("x-repo-commit") : commit_;
    if (!size || !is_hex(commit, 40) || !(is_hex(checksum, 40) || is_hex(checksum, 64))) {
      fail(
          "{} gave no usable commit, size and checksum for {} of {}. Check HF_ENDPOINT and any "
          "proxy.",
          client.site, file, id_);
    }
    if (commit_.empty()) write_file(with_folder(folder() / "refs/main"), commit);
    commit_ = commit;

    detail::download(client, {.url = url(client, file),
                              .label = id_ + "/" + file,
                              .size = *size,
                              .checksum = checksum,
                              .destination = with_folder(folder() / "blobs" / checksum),
                              .lock = with_folder(cache_ / ".locks" / name_ / (checksum + ".lock")),
                              .show_progress = !is_on({"HF_HUB_DISABLE_PROGRESS_BARS"})});
    if (has(file)) return;  // another process was faster, or the link outlived its blob
    const fs::path link = with_folder(snapshot() / file);
    std::error_code error;
    fs::remove(link, error);
    fs::create_symlink(fs::path("../../blobs") / checksum, link, error);
    if (!has(file)) {
      fail("cannot make the link {}: {}. Set HF_HOME to a folder that can hold symbolic links.",
           link.string(), error.message());
    }
  }

  std::string id_;
  fs::path cache_;
  std::string name_;
  bool is_offline_;
  std::string commit_;
};

// Other tools fetch only the files that they want. Asking about the minor ones each time would cost
// a warm start its round trips, so they are fetched only with, and before, the main ones.
void fetch_tokenizer(Repository& model) {
  if (model.knows("tokenizer.json") && model.knows("tokenizer_config.json")) return;
  for (const char* file :
       {"special_tokens_map.json", "chat_template.jinja", "tokenizer_config.json"}) {
    model.fetch_unless_offline(file);
  }
  model.fetch("tokenizer.json");
}

std::set<std::string> shard_names(const fs::path& index_path) {
  const Json index = read_json(index_path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    refuse("{} has no weight_map, so the model's shards are unknown.", index_path.string());
  }
  std::set<std::string> names;
  for (const Json& name : *map) {
    if (!name.is_string() || !is_plain_name(name.get_ref<const std::string&>())) {
      refuse("{} names the shard {}. A shard must be a plain file name in the model's own folder.",
             index_path.string(), detail::excerpt(name.dump()));
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

void fetch_weights(Repository& model) {
  const std::string whole = "model.safetensors", index = "model.safetensors.index.json";
  if (model.has(whole)) return;
  if (!model.has(index)) {
    model.fetch_unless_offline("generation_config.json");
    if (model.fetch(whole)) return;
    if (!model.fetch(index)) {
      refuse(
          "{} has neither {} nor {}. Choose a model with safetensors weights, or convert this "
          "one with transformers' save_pretrained.",
          model.id(), whole, index);
    }
  }
  for (const std::string& shard : shard_names(model.snapshot() / index)) {
    if (!model.fetch(shard)) refuse("{} lacks {}, which its {} names.", model.id(), shard, index);
  }
}

}  // namespace

bool is_hub_id(std::string_view text) {
  const size_t slash = text.find('/');
  return is_plain_name(text.substr(0, slash)) &&
         (slash == text.npos || is_plain_name(text.substr(slash + 1)));
}

fs::path fetch_model(const std::string& id, Fetch what) {
  if (!is_hub_id(id)) {
    refuse("\"{}\" is not a hub id. One looks like HuggingFaceTB/SmolLM2-135M-Instruct.", id);
  }
  Repository model(id);
  if (!model.fetch("config.json")) {
    refuse(
        "{} is not a folder here, and the hub has no config.json under that name. Check the "
        "spelling.",
        id);
  }
  if (what >= Fetch::tokenizer) fetch_tokenizer(model);
  if (what >= Fetch::all) fetch_weights(model);
  return model.snapshot();
}

}  // namespace guardbit
