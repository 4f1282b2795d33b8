// The work of a language model: a training step, evaluation and decoding.

#include <cmath>

#include "engine/error.h"
#include "engine/text.h"
#include "lab/bench/work.h"
#include "ops/ops.h"
#include "train/language/assemble.h"
#include "train/language/token_batch.h"
#include "train/plan.h"
#include "train/step.h"

namespace guardbit {
namespace {

// So low that a thousand steps on one batch leave the values, and so the timing, much as they were.
constexpr double learning_rate = 1e-6;

std::vector<Linear*> linear_layers(Transformer& model) {
  std::vector<Linear*> layers;
  for (Module* module : model.modules()) {
    if (auto* layer = dynamic_cast<Linear*>(module)) layers.push_back(layer);
  }
  return layers;
}

// The operations of the products for one token that sees `keys` keys.
double flops_of_token(Transformer& model, double keys, bool training) {
  const ModelConfig& c = model.config();
  double products = (training ? 7 : 2) * keys * double(c.layers * c.heads * c.head_size);
  for (const Linear* layer : linear_layers(model)) {
    for (const Parameter* p : {layer->weight, layer->lora_a, layer->lora_b}) {
      if (p != nullptr) products += double(p->count()) * (!training ? 1 : (p->trainable ? 3 : 2));
    }
  }
  return 2 * products;
}

// One kind of work on one model: `rows` rows of `length` tokens, of which decoding has one.
class ModelWork {
 public:
  ModelWork(Settings settings, std::string kind, int64_t past, int64_t new_tokens)
      : s_(std::move(settings)), kind_(std::move(kind)), past_(past) {
    if (kind_ != "train") s_.lora_rank = 0;
    if (kind_ == "decode") s_.batch = 1, s_.seq_len = past + new_tokens;
    s_.micro_batch = s_.batch;
    s_.lr = learning_rate;
  }

  std::string name() const {
    if (kind_ == "decode") return fmt::format("decode {} after {}", *s_.seq_len - past_, past_);
    return fmt::format("{} {}x{}{}", kind_, s_.batch, *s_.seq_len,
                       s_.lora_rank > 0 ? fmt::format(", LoRA {}", s_.lora_rank) : "");
  }
  Shape sizes() const { return {s_.batch, *s_.seq_len, kind_ == "decode" ? past_ : 0}; }
  double tokens() const { return double(s_.batch * *s_.seq_len - sizes()[2]); }

  Plan plan(const Recipe& recipe) const {
    Settings s = s_;
    s.precision = recipe.text();
    const Assembly a = open(s);
    return make_plan(workload_of(a, s, *s.seq_len), recipe, s, purpose());
  }

  void check(const Recipe& recipe, const Device& device) const {
    require_fit(plan(recipe), s_, device);
    Settings s = s_;
    batch(open(s));
  }

  void save_values(const fs::path& folder) const {
    Settings s = s_;
    const Assembly a = open(s);
    const auto whole = [](const Parameter& p) { return p.source(0, p.count()).to(fp32); };
    save_model(*a.model, a.spec, a.tokenizer, folder, whole);
    const TokenBatch rows = batch(a);
    std::vector<TensorEntry> entries;
    for (const auto& [name, ids] : {std::pair{"inputs", rows.inputs}, {"targets", rows.targets}}) {
      const Tensor x = Tensor::from({ids.begin(), ids.end()}, {s.batch, *s.seq_len}, fp32);
      entries.push_back({name, x.shape(), {}, [x] { return Tensor(x); }});
    }
    for (const Linear* layer : linear_layers(*a.model)) {
      for (const Parameter* p : {layer->lora_a, layer->lora_b}) {
        if (p != nullptr) entries.push_back({p->name, p->shape, {}, [=] { return whole(*p); }});
      }
    }
    write_safetensors(folder / "values.safetensors", entries);
  }

  Timed load(const Recipe& recipe, Device& device) const {
    Settings s = s_;
    const Assembly a = open(s);
    const auto loaded = std::make_shared<Loaded>(a.model, recipe, device, batch(a));
    if (kind_ == "decode") return decoding(loaded);
    Timed timed = kind_ == "train" ? training(loaded) : evaluation(loaded);
    timed.flops = tokens() * flops_of_token(*a.model, double(*s.seq_len + 1) / 2, kind_ == "train");
    return timed;
  }

 private:
  struct Loaded {
    Loaded(std::shared_ptr<Transformer> described, const Recipe& recipe, Device& device,
           TokenBatch rows)
        : model(std::move(described)),
          recipe(recipe),
          shards(*model, sharding_plan(*model), recipe, device),
          rows(std::move(rows)) {}

    std::shared_ptr<Transformer> model;
    const Recipe& recipe;
    Shards shards;
    TokenBatch rows;
  };

  Purpose purpose() const { return kind_ == "train" ? Purpose::training : Purpose::inference; }

  Assembly open(Settings& s) const {
    Assembly a = assemble(s, Fetch::all, purpose());
    if (kind_ != "train") freeze(*a.model);
    // Weights are drawn in fp64. A peer gets them in fp32, and so the reference must too.
    for (Parameter* p : a.model->parameters()) {
      p->source = [read = p->source](int64_t begin, int64_t end) {
        Tensor x = read(begin, end);
        return x.format() == fp64 ? x.to(fp32) : x;
      };
    }
    return a;
  }

  // The data's first tokens, end to end, or else random ones.
  TokenBatch batch(const Assembly& a) const {
    const int64_t count = s_.batch * *s_.seq_len;
    std::vector<int32_t> ids;
    if (Settings s = s_; !s.data.empty()) {
      const Dataset data = load_data(a, s).train;
      for (int64_t i = 0; i < data.size() && std::ssize(ids) <= count; ++i)
        std::ranges::copy(data[i].inputs, std::back_inserter(ids));
      if (std::ssize(ids) <= count)
        refuse("--data has {} tokens, and {} needs {}.", ids.size(), name(), count + 1);
    }
    for (const Seed seed = s_.seed_for("tokens"); std::ssize(ids) <= count;)
      ids.push_back(int32_t(seed.bits(ids.size()) % a.spec.config.vocabulary));
    return {{ids.begin(), ids.begin() + count},
            {ids.begin() + 1, ids.begin() + count + 1},
            std::vector(s_.batch, int32_t(*s_.seq_len))};
  }

  Timed training(const std::shared_ptr<Loaded>& x) const {
    const std::vector batches{x->rows.on(*x->model)};
    const auto optimizer = std::make_shared<Optimizer>(*x->model, s_.optimizer_options(),
                                                       LossScaler(x->recipe.loss_scaling()));
    const auto gradients = [=] {
      // Training skips the steps that overflow, and so does this.
      double& scale = optimizer->scaler.scale;
      for (;; scale /= 2) {
        find_gradients(x->recipe, x->shards, batches, {}, scale);
        const bool is_finite = std::isfinite(x->shards.totals().to_vector<double>()[0]);
        if (is_finite || !optimizer->scaler.dynamic || scale <= 1) break;
      }
      std::vector<TensorEntry> entries;
      for (const Parameter* p : x->model->parameters()) {
        if (!p->trainable) continue;
        entries.push_back({p->name, p->shape, {}, [=] {
                             const Tensor sum = x->shards.whole(*p, p->gradient);
                             return sum.to(wide_for(sum.format())) / scale;
                           }});
      }
      return entries;
    };
    return {[=] { train_step(x->recipe, x->shards, *optimizer, batches, {}); }, gradients};
  }

  static Timed evaluation(const std::shared_ptr<Loaded>& x) {
    const auto run = [x] {
      const Context context(x->recipe);
      const Tensor losses = x->rows.loss(*x->model).per_token;
      return std::vector<TensorEntry>{
          {"losses", losses.shape(), {}, [=] { return losses.to(cpu()); }}};
    };
    return {run, run};
  }

  // The tokens are given and not chosen, so that every recipe and peer does the same work.
  Timed decoding(const std::shared_ptr<Loaded>& x) const {
    const Transformer& model = *x->model;
    const auto cache = std::make_shared<KvCache>();
    const int64_t past = past_, end = *s_.seq_len;
    const auto hidden = [x, cache](int64_t first, int64_t count) {
      const Rows rows({int32_t(count)}, x->model->device(), int32_t(first));
      return x->model->hidden(std::span(x->rows.inputs).subspan(first, count), rows, cache.get());
    };
    const Context context(x->recipe);
    hidden(0, std::max<int64_t>(past, 1));
    const double keys = double(past + end + 1) / 2;
    double bytes = keys * double(cache->bytes()) / double(std::max<int64_t>(past, 1));
    for (const Linear* layer : linear_layers(*x->model))
      bytes += double(layer->weight->value.bytes());

    const auto decode = [=, &model](const Tensor& kept) {
      const Context context(x->recipe);
      for (int64_t i = past; i < end; ++i) {
        const Tensor logits = model.logits(hidden(i, 1)).to(cpu());
        if (kept) kept.sliced(0, i - past, i - past + 1).assign(logits);
      }
    };
    const auto logits = [=, &model] {
      const Tensor all =
          Tensor::empty({end - past, model.config().vocabulary}, x->recipe.at("").wide());
      decode(all);
      return std::vector<TensorEntry>{{"logits", all.shape(), {}, [all] { return Tensor(all); }}};
    };
    return {[=] { decode({}); }, logits, tokens() * flops_of_token(*x->model, keys, false),
            tokens() * bytes};
  }

  Settings s_;
  std::string kind_;
  int64_t past_;
};

bool needs_lora(const Settings& s, std::span<const Recipe> recipes) {
  try {
    for (const Recipe& recipe : recipes) ModelWork(s, "train", 0, 0).plan(recipe);
  } catch (const InputError&) {
    return true;  // If that was not the reason, it is given again when LoRA is checked.
  }
  return false;
}

}  // namespace

std::vector<Work> model_works(Settings s, const ModelWorks& asked,
                              std::span<const Recipe> recipes) {
  Settings found = s;
  const Assembly a = assemble(found, Fetch::config);
  if (a.lora && !found.adapter.empty())
    refuse("{} is an adapter. Give its base as --model, with --lora-rank.", s.model);
  const ModelConfig& c = a.spec.config;
  constexpr int64_t usual_tokens = 1024, most_tokens = 1 << 24;
  if (!s.seq_len) s.seq_len = std::min<int64_t>(*found.seq_len, 256);
  if (!asked.has_batch) s.batch = std::max<int64_t>(1, usual_tokens / *s.seq_len);
  if (s.batch * *s.seq_len > most_tokens)
    refuse("--batch times --seq-len is past the limit of {} tokens.", most_tokens);

  std::vector<Work> works;
  for (const std::string& kind : asked.kinds) {
    if (kind == "attention") {
      works.push_back(attention_work(s.batch, *s.seq_len, c.heads, c.kv_heads, c.head_size,
                                     s.seed_for("values")));
      continue;
    }
    if (kind == "train" && !asked.has_rank && needs_lora(s, recipes)) s.lora_rank = 8;
    if (const auto limit = c.position_limit();
        kind == "decode" && limit && asked.past + asked.new_tokens > *limit) {
      refuse("--past and --max-tokens come to more than the {} positions of {}.", *limit, s.model);
    }
    const ModelWork work(s, kind, asked.past, asked.new_tokens);
    works.push_back(
        {kind, work.name(), work.sizes(), work.tokens(), std::bind_front(&ModelWork::check, work),
         std::bind_front(&ModelWork::save_values, work), std::bind_front(&ModelWork::load, work)});
  }
  return works;
}

}  // namespace guardbit
