#include "dist/group.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "engine/error.h"
#include "io/files.h"

namespace guardbit {
namespace {

std::atomic<int64_t> received_bytes = 0;

// Below this many elements, a second round of messages costs more than it saves.
constexpr int64_t two_round_sum = 1 << 14;

// The rows of a wide matrix added from the first to the last, and rounded once.
Tensor add_rows(const Tensor& rows, const Format& format) {
  const int64_t count = rows.size(1);
  Tensor total;
  for (int64_t row = 0; row < rows.size(0);) {
    std::vector<Array> terms;
    if (total) terms.push_back(total.array());
    for (; row < rows.size(0) && terms.size() < Device::max_terms; ++row) {
      terms.push_back(rows.array() + row * count);
    }
    const Tensor out =
        Tensor::empty({count}, row < rows.size(0) ? rows.format() : format, rows.device());
    rows.device().add(terms, out.array(), count);
    total = out;
  }
  return total;
}

}  // namespace

const Tensor& Transfer::get() {
  if (wait_) std::exchange(wait_, {})();
  sent_ = {};
  return received_;
}

void Group::require_own_device(const Tensor& x) const {
  if (&x.device() == device_) return;
  refuse("this group's tensors lie on {}, not {}.", device_->name(), x.device().name());
}

Transfer Group::start(const Tensor& x, int64_t piece, bool gathering) const {
  Transfer transfer;
  if (!transport_ || piece == 0) {
    transfer.received_ = x.reshaped({size(), piece});
    return transfer;
  }
  require_own_device(x);
  transfer.sent_ = x.contiguous();
  transfer.received_ = Tensor::empty({size(), piece}, x.format(), *device_);
  void* send = transfer.sent_.data();
  void* receive = transfer.received_.data();
  const int64_t bytes = piece * element_bytes(x.format());
  transfer.wait_ = gathering ? transport_->all_gather(send, receive, bytes)
                             : transport_->exchange(transport_->to_all(send, bytes, bytes),
                                                    transport_->to_all(receive, bytes, bytes));
  received_bytes += bytes * (size() - 1);
  return transfer;
}

Transfer Group::all_gather(const Tensor& x) const { return start(x, x.count(), true); }

Transfer Group::all_to_all(const Tensor& x) const {
  if (x.count() % size() != 0) {
    refuse("all_to_all: {} elements are not {} equal pieces.", x.count(), size());
  }
  return start(x, x.count() / size(), false);
}

Tensor Group::sum(const Tensor& x, const Format& format) const {
  if (x.format() != wide_for(x.format())) {
    refuse("sum: partial sums cross ranks in fp32 or fp64, not {}.", x.format().name);
  }
  if (!transport_ || x.count() == 0) return x.to(format);
  if (x.count() < two_round_sum || x.count() % size() != 0) {
    return add_rows(all_gather(x).get(), format).reshaped(x.shape());
  }
  // Each rank adds one piece, and the results travel narrow.
  const Tensor piece = add_rows(all_to_all(x).get(), format);
  return all_gather(piece).get().reshaped(x.shape());
}

void Group::exchange(std::span<const Message> sends, std::span<const Message> receives) const {
  if (sends.empty() && receives.empty()) return;
  // A tensor with gaps travels as a copy. An int8 matrix's scales follow its codes.
  Tensors dense;
  const auto pieces_of = [&](std::span<const Message> messages, bool is_sent) {
    std::vector<detail::Transport::Piece> pieces;
    for (const auto& [peer, x] : messages) {
      require_own_device(x);
      const Tensor& copy = dense.emplace_back(is_sent || x.is_contiguous()
                                                  ? x.contiguous()
                                                  : Tensor::empty(x.shape(), x.format(), *device_));
      for (const Tensor& part : {copy, copy.scales()}) {
        if (!part) continue;
        pieces.push_back({peer, part.data(), part.bytes()});
        if (!is_sent) received_bytes += part.bytes();
      }
    }
    return pieces;
  };
  const auto incoming = pieces_of(receives, false);
  transport_->exchange(pieces_of(sends, true), incoming)();
  for (size_t i = 0; i < receives.size(); ++i) {
    if (!receives[i].x.is_contiguous()) receives[i].x.assign(dense[i]);
  }
}

std::vector<double> Group::gather(const std::vector<double>& values) const {
  if (!transport_) return values;
  return all_gather(Tensor::from(values, {std::ssize(values)}, fp64, *device_))
      .get()
      .to_vector<double>();
}

bool Group::any(bool condition) const {
  return std::ranges::count(gather({double(condition)}), 1) > 0;
}

std::vector<std::string> Group::gather_text(const std::string& text) const {
  const std::vector<double> sizes = gather({double(text.size())});
  const size_t words = size_t(*std::max_element(sizes.begin(), sizes.end())) / sizeof(double) + 1;
  std::vector<double> packed(words);
  std::memcpy(packed.data(), text.data(), text.size());
  const std::vector<double> all = gather(packed);
  std::vector<std::string> texts(sizes.size());
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank].assign(reinterpret_cast<const char*>(&all[rank * words]), size_t(sizes[rank]));
  }
  return texts;
}

void Group::together(const std::function<void()>& work) const {
  if (!transport_) return work();
  std::exception_ptr own;
  std::string report;  // A letter for the kind, and then the message.
  try {
    work();
  } catch (const std::exception& error) {
    own = std::current_exception();
    const char kind = dynamic_cast<const InputError*>(&error) != nullptr   ? 'i'
                      : dynamic_cast<const WriteError*>(&error) != nullptr ? 'w'
                                                                           : 'o';
    // Bad input is the same everywhere, but any other failure has a place.
    report = kind + (kind == 'o' ? fmt::format("on rank {}: ", rank()) : "") + error.what();
  }
  const std::vector<std::string> reports = gather_text(report);
  if (own) std::rethrow_exception(own);
  for (const std::string& other : reports) {
    if (other.starts_with('i')) throw InputError(other.substr(1));
    if (other.starts_with('w')) throw WriteError(other.substr(1));
    if (!other.empty()) throw std::runtime_error(other.substr(1));
  }
}

Group Group::subgroup(int first, int stride, int count) const {
  if (count == size()) return *this;
  return {transport_->subgroup(first, stride, count), *device_};
}

int64_t Group::bytes_received() { return received_bytes; }

Mesh::Mesh(const Group& all, int tp) : world(all) {
  if (tp < 1 || all.size() % tp != 0) {
    refuse("{} ranks cannot be put in tensor-parallel groups of {}.", all.size(), tp);
  }
  const int place = all.rank() % tp;
  if (tp == 1 || tp < all.size()) data = all.subgroup(place, tp, all.size() / tp);
  if (tp > 1) tensor = all.subgroup(all.rank() - place, 1, tp);
}

}  // namespace guardbit
