// The Python binding of score.h and truncate.h.
#pragma once

#include "binding.h"
#include "score.h"
#include "truncate.h"

namespace dlmfast {
namespace {

void score_arrays(const py::array& logits, const Dense<int64_t>& source, int64_t mask_id, std::vector<int64_t> banned,
                  const std::optional<Dense<double>>& uniform, const std::optional<Dense<float>>& scales,
                  const std::optional<Dense<int64_t>>& given, Dense<int64_t> token, Dense<float> values,
                  const std::string& target, int threads) {
  require(logits.ndim() == 3 && logits.shape(2) > 0, "logits must be [rows, positions, vocabulary]");
  require(logits.size() == 0 || logits.shape(2) == 1 || logits.strides(2) == logits.itemsize(),
          "the vocabulary must be contiguous");
  require(source.ndim() == 2 && source.shape(0) == logits.shape(0), "source must be [rows, block]");
  const py::ssize_t rows = source.shape(0), block = source.shape(1), count = rows * block;
  require(has_shape(token, {rows, block}) && has_shape(values, {4, rows, block}), "the outputs must match source");
  require(!uniform || has_shape(*uniform, {rows, block}), "uniform must match source");
  require(!uniform || (scales && has_shape(*scales, {rows})), "uniform needs one scale for each row");
  require(!given || has_shape(*given, {rows, block}), "given must match source");

  ScoreJob job;
  job.dtype = dtype_of(logits);
  job.vocab = logits.shape(2);
  job.mask_id = mask_id;
  job.banned = std::move(banned);
  std::sort(job.banned.begin(), job.banned.end());
  job.uniform = uniform ? uniform->data() : nullptr;
  for (py::ssize_t i = 0; uniform && i < count; i++) job.scales.push_back(scales->data()[i / block]);
  job.given = given ? given->data() : nullptr;
  job.rows.resize(count);
  for (py::ssize_t i = 0; i < count; i++) {
    const int64_t position = source.data()[i];
    require(position < logits.shape(1), "source points past the logits");
    if (position >= 0)
      job.rows[i] =
          static_cast<const char*>(logits.data()) + i / block * logits.strides(0) + position * logits.strides(1);
  }
  float* planes = values.mutable_data();
  const ScoreColumns out{token.mutable_data(), planes, planes + count, planes + 2 * count, planes + 3 * count};
  py::gil_scoped_release unlocked;
  score(job, out, target, threads);
}

void truncate_arrays(py::array_t<float> logits, const Dense<double>& filters, const std::string& target, int threads) {
  require(logits.ndim() == 2 && last_axis(logits) <= kMaxLength, "logits must be [rows, vocabulary]");
  const py::ssize_t rows = logits.shape(0), vocab = logits.shape(1), item = sizeof(float);
  require(rows == 0 || vocab == 1 || logits.strides(1) == item, "the vocabulary must be contiguous");
  require(has_shape(filters, {rows, 3}), "filters must be [rows, 3]");
  TruncateJob job{logits.mutable_data(), vocab, logits.strides(0) / item, {}};
  for (py::ssize_t row = 0; row < rows; row++) {
    const double scale = filters.at(row, 0), top_p = filters.at(row, 1), top_k = filters.at(row, 2);
    require(top_p >= 0 && top_k >= 1, "top_p must not be negative, and top_k must be positive");
    job.filters.push_back({static_cast<float>(scale), top_p, static_cast<int64_t>(std::min<double>(top_k, vocab))});
  }
  py::gil_scoped_release unlocked;
  truncate(job, target, threads);
}

}  // namespace

inline void bind_score(py::module_& module) {
  module.def("truncate", &truncate_arrays, "logits"_a.noconvert(), "filters"_a, "target"_a, "threads"_a);
  module.def("score", &score_arrays, "logits"_a, "source"_a, "mask_id"_a, "banned"_a, "uniform"_a,
             "scales"_a, "given"_a, "token"_a.noconvert(), "values"_a.noconvert(), "target"_a,
             "threads"_a);
}

}  // namespace dlmfast
