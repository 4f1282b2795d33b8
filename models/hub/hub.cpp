#include "models/hub/hub.h"

#include <fmt/ranges.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "engine/text.h"
#include "io/json.h"
#include "io/unicode.h"
#include "models/hub/download.h"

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

// The libcurl in a wheel was built elsewhere, and does not know where this system keeps them.
std::string system_certificates() {
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (is_there(file)) return file;
  }
  return {};
}

detail::HttpClient make_client() {
  std::string site = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (site.ends_with('/')) site.pop_back();
  const uint64_t timeout = to_number(variable({"HF_HUB_DOWNLOAD_TIMEOUT"})).value_or(30);
  return {.site = site,
          .token = read_token(),
          .certificate_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"},
                                       system_certificates()),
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

// A branch may have slashes in its name, as refs/pr/1 has.
bool is_revision(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, '/');
  return text.find(' ') == text.npos && std::all_of(parts.begin(), parts.end(), is_plain_name);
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

// One model in the cache. All its files come from one commit: the one that the revision names in
// the cache, or else on the hub.
class Repository {
 public:
  explicit Repository(const std::string& id)
      : id_(id.substr(0, id.find('@'))),
        revision_(id == id_ ? "main" : id.substr(id_.size() + 1)),
        cache_(path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub")),
        name_("models--" + id_),
        is_offline_(is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
    if (const size_t slash = name_.find('/'); slash != name_.npos) name_.replace(slash, 1, "--");
    commit_ = fs::is_regular_file(ref()) ? read_file(ref(), 1 << 16).substr(0, 40) : revision_;
    if (!is_hex(commit_, 40)) commit_.clear();
  }

  const std::string& id() const { return id_; }
  bool is_offline() const { return is_offline_; }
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
    return take(client.head(url(client, file)), client, file);
  }

  // For a file that a model may lack, beside others that are cached already. Those must serve when
  // the hub is out of reach, as they do in transformers.
  void fetch_if_reachable(const std::string& file) {
    if (is_offline_ || is_unreachable_ || knows(file)) return;
    detail::HttpClient client = make_client();
    client.retries = 0;
    client.timeout_seconds = std::min(client.timeout_seconds, 10L);
    const HttpResponse response = client.head(url(client, file));
    is_unreachable_ = !response.error.empty() || (response.status >= 400 && response.status != 404);
    if (!is_unreachable_) take(response, make_client(), file);
  }

 private:
  fs::path folder() const { return cache_ / name_; }
  fs::path ref() const { return folder() / "refs" / revision_; }
  fs::path absence_mark(const std::string& file) const {
    return folder() / ".no_exist" / commit_ / file;
  }

  std::string url(const detail::HttpClient& client, const std::string& file) const {
    const std::string& revision = commit_.empty() ? revision_ : commit_;
    return fmt::format("{}/{}/resolve/{}/{}", client.site, id_,
                       fmt::join(split(revision, '/'), "%2F"), file);
  }

  // Acts on the hub's answer about a file, and returns whether there is one.
  bool take(const HttpResponse& response, const detail::HttpClient& client,
            const std::string& file) {
    require_answer(response, client, file);
    if (response.status != 404) {
      store(response, client, file);
      return true;
    }
    // A proxy can answer 404 too. huggingface_hub believes the mark for good, so only the hub's own
    // word may leave one.
    if (response.header("x-error-code") == "EntryNotFound" && !commit_.empty() &&
        response.header("x-repo-commit") == commit_) {
      write_file(with_folder(absence_mark(file)), "");
    }
    return false;
  }

  void require_answer(const HttpResponse& response, const detail::HttpClient& client,
                      const std::string& file) const {
    if (!response.error.empty()) {
      fail("cannot reach {} for {} of {}: {}. Check the network, or name a model folder.",
           client.public_site(), file, id_, response.error);
    }
    const std::string code = response.header("x-error-code");
    if (response.status == 401 || response.status == 403 || code == "RepoNotFound") {
      std::string reason = response.header("x-error-message").substr(0, 1000);
      std::erase_if(reason, [](uint8_t byte) { return byte < ' ' || byte > '~'; });
      refuse(
          "{} is not a folder here, and {} does not give out a model of that name (HTTP {}{}). "
          "Check the spelling. For a gated or private model, accept its terms on the hub and "
          "set HF_TOKEN.",
          id_, client.public_site(), response.status, reason.empty() ? "" : ": " + reason);
    }
    if (code == "RevisionNotFound" && !commit_.empty() && commit_ != revision_) {
      refuse("the hub no longer has the cached commit {} of {}. Delete {} to start again.", commit_,
             id_, ref().string());
    }
    if (code == "RevisionNotFound") {
      refuse("{} has no revision \"{}\". Name a branch, a tag or a whole commit.", id_, revision_);
    }
    if (response.status >= 400 && response.status != 404) {
      fail("{} answered HTTP {} for {} of {}. Try again later.", client.public_site(),
           response.status, file, id_);
    }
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
          client.public_site(), file, id_);
    }
    if (commit_.empty()) write_file(with_folder(ref()), commit);
    commit_ = commit;

    detail::download(client, {.url = url(client, file),
                              .label = id_ + "/" + file,
                              .size = *size,
                              .checksum = checksum,
                              .destination = with_folder(folder() / "blobs" / checksum),
                              .lock = with_folder(cache_ / ".locks" / name_ / (checksum + ".lock")),
                              .show_progress = !is_on({"HF_HUB_DISABLE_PROGRESS_BARS"})});
    const fs::path link = with_folder(snapshot() / file);
    // Other processes may be reading the link or making it, so it is never absent once made.
    const fs::path draft = fmt::format("{}.{}.partial", link.string(), syscall(SYS_gettid));
    std::error_code error;
    fs::create_symlink(fs::path("../../blobs") / checksum, draft, error);
    if (!error) fs::rename(draft, link, error);
    if (!has(file)) {
      fail("cannot make the link {}: {}. Set HF_HOME to a folder that can hold symbolic links.",
           link.string(), error.message());
    }
  }

  std::string id_, revision_;
  fs::path cache_;
  std::string name_;
  bool is_offline_, is_unreachable_ = false;
  std::string commit_;
};

void fetch_tokenizer(Repository& model) {
  if (!model.knows("tokenizer.json")) {
    if (model.is_offline()) return;
    for (const char* file : {"tokenizer_config.json", "special_tokens_map.json",
                             "added_tokens.json", "chat_template.jinja", "tokenizer.json"}) {
      model.fetch(file);
    }
    return;
  }
  // Another tool may have fetched only some of the files. To spare a warm start its round trips,
  // the hub is asked only for what the cached settings leave open.
  model.fetch_if_reachable("tokenizer_config.json");
  const Json settings = model.has("tokenizer_config.json")
                            ? read_json(model.snapshot() / "tokenizer_config.json")
                            : Json();
  if (!settings.contains("chat_template")) model.fetch_if_reachable("chat_template.jinja");
  if (settings.contains("added_tokens_decoder")) return;
  model.fetch_if_reachable("special_tokens_map.json");
  model.fetch_if_reachable("added_tokens.json");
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
  if (model.has(whole) || model.has(index)) model.fetch_if_reachable("generation_config.json");
  if (model.has(whole)) return;
  if (!model.has(index)) {
    if (!model.is_offline()) model.fetch("generation_config.json");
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

// A repository that has this file, which is then in the cache.
Repository open_with(const std::string& id, const std::string& file) {
  if (!is_hub_id(id)) {
    refuse("\"{}\" is not a hub id. One looks like HuggingFaceTB/SmolLM2-135M-Instruct.", id);
  }
  Repository repository(id);
  if (!repository.fetch(file)) {
    refuse("{} is not a folder here, and the hub has no {} under that name. Check the spelling.",
           id, file);
  }
  return repository;
}

}  // namespace

bool is_hub_id(std::string_view text) {
  if (const size_t at = text.find('@'); at != text.npos) {
    return is_hub_id(text.substr(0, at)) && is_revision(text.substr(at + 1));
  }
  const size_t slash = text.find('/');
  return is_plain_name(text.substr(0, slash)) &&
         (slash == text.npos || is_plain_name(text.substr(slash + 1)));
}

void require_hub_id(const std::string& name, std::string_view kind, std::string_view choices) {
  if (!is_hub_id(name) || name.ends_with(".json")) {
    refuse(
        "there is no {} at \"{}\": no such file or folder. Name {}, or a hub id such as "
        "openai-community/gpt2.",
        kind, name, choices);
  }
  // "runs/frist" is spelled like a hub id, but beside a folder `runs` it is a slip. A stranger's
  // model of that name must not stand in for it.
  const fs::path parent = fs::path(name).parent_path();
  if (std::error_code absent; name.find('@') == name.npos && fs::is_directory(parent, absent)) {
    refuse(
        "there is no {0} at \"{1}\": the folder {2} has no {3}. Check the spelling, or write "
        "{1}@main if you mean the hub's.",
        kind, name, parent.string(), fs::path(name).filename().string());
  }
}

fs::path fetch_model(const std::string& id, Fetch what) {
  Repository model = open_with(id, "config.json");
  if (what >= Fetch::tokenizer) fetch_tokenizer(model);
  if (what >= Fetch::all) fetch_weights(model);
  return model.snapshot();
}

fs::path fetch_adapter(const std::string& id) {
  Repository adapter = open_with(id, "adapter_config.json");
  const std::string weights = "adapter_model.safetensors";
  if (adapter.has(weights)) {
    for (const char* file : {"guardbit.json", "generation_config.json", "tokenizer.json"}) {
      adapter.fetch_if_reachable(file);
    }
    if (adapter.has("tokenizer.json")) fetch_tokenizer(adapter);
    return adapter.snapshot();
  }
  for (const char* file : {"guardbit.json", "generation_config.json"}) adapter.fetch(file);
  fetch_tokenizer(adapter);
  if (!adapter.fetch(weights)) refuse("{} has no {}, and only safetensors are read.", id, weights);
  return adapter.snapshot();
}

}  // namespace guardbit
