#include "dist/split.h"

#include <algorithm>

#include "engine/parallel.h"

namespace guardbit {
namespace {

Tensor read_rows(const Source& source, int64_t first, int64_t last, int64_t width) {
  return source(first * width, last * width).reshaped({last - first, width});
}

// Rows [first, last) of the whole.
Tensor join_rows(const Cut& cut, const std::vector<Source>& sources, int64_t first, int64_t last) {
  const int64_t width = cut.width();
  Tensor out;
  const auto place = [&](const Tensor& piece, int64_t row, int64_t column) {
    if (!out)
      out = Tensor::empty({last - first, cut.axis == 1 ? cut.whole[1] : width}, piece.format());
    out.sliced(0, row, row + piece.size(0)).sliced(1, column, column + width).assign(piece);
  };
  if (cut.axis == 1) {
    for (int part = 0; part < cut.parts; ++part) {
      place(read_rows(sources[part], first, last, width), 0, part * width);
    }
    return out;
  }
  const int64_t run = cut.run();
  for (int64_t row = first; row < last;) {
    const int64_t count = std::min(last - row, run - row % run);
    const int64_t local = row / run / cut.parts * run + row % run;
    place(read_rows(sources[row / run % cut.parts], local, local + count, width), row - first, 0);
    row += count;
  }
  return out;
}

}  // namespace

Shape Cut::shape() const {
  Shape local = whole;
  if (parts > 1) local[axis] /= parts;
  return local;
}

int64_t Cut::width() const { return whole.size() < 2 ? 1 : count() / shape()[0]; }

int64_t Cut::whole_row(int part, int64_t row) const {
  return parts == 1 || axis == 1 ? row : Split{part, parts, run()}.whole(row);
}

Tensor Cut::rows(const Source& source, int part, int64_t first, int64_t last,
                 const Format& format) const {
  const int64_t columns = width();
  if (parts == 1) return read_rows(source, first, last, columns).to(format);
  if (axis == 1) {
    const Tensor wide_rows = read_rows(source, first, last, whole[1]).to(format);
    return wide_rows.sliced(1, part * columns, (part + 1) * columns).contiguous();
  }
  Tensor out = Tensor::empty({last - first, columns}, format);
  for (int64_t row = first; row < last;) {
    const int64_t length = std::min(last - row, run() - row % run());
    const int64_t global = whole_row(part, row);
    out.sliced(0, row - first, row - first + length)
        .assign(read_rows(source, global, global + length, columns));
    row += length;
  }
  return out;
}

Source Cut::join(std::vector<Source> sources) const {
  if (parts == 1) return sources.at(0);
  return [cut = *this, sources = std::move(sources)](int64_t begin, int64_t end) {
    if (begin == end) return sources[0](0, 0);
    const int64_t row = element_count(cut.whole) / cut.whole[0], first = begin / row;
    const Tensor strip = join_rows(cut, sources, first, ceil_div(end, row));
    return strip.reshaped({strip.count()}).sliced(0, begin - first * row, end - first * row);
  };
}

}  // namespace guardbit
