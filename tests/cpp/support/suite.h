// A list of cases that vary one thing, and the check that every kernel gets them right.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "support/backend.h"
#include "support/case.h"
#include "support/random.h"

namespace linfuse::test {

/// Kernels specialise by these, so a suite repeats what it varies in each.
enum class Batch : std::uint8_t { kFew, kDecode, kLarge };
enum class Form : std::uint8_t {
  kDense,
  kInt8,
  kLoraOnly,
  kGroupedInt8,
  kInt4,
  kFp8,
  kW8A8,
  kFloat4
};

inline constexpr auto kBatches = {Batch::kFew, Batch::kDecode, Batch::kLarge};
inline constexpr auto kLinearForms = {Form::kDense, Form::kInt8};
inline constexpr auto kOtherFormats = {Form::kGroupedInt8, Form::kInt4, Form::kFp8, Form::kW8A8,
                                       Form::kFloat4};
inline constexpr auto kForms = {Form::kDense, Form::kInt8, Form::kLoraOnly};

/// A kernel may take one of these and refuse the others.
enum class Call : std::uint8_t { kLinear, kIntegerLinear, kAddLora };

inline constexpr auto kCalls = {Call::kLinear, Call::kIntegerLinear, Call::kAddLora};

enum class Takers : std::uint8_t {
  /// A kernel that takes an ordinary call of some kind must take one of the suite's too.
  kEveryKernel,
  /// The cases are so odd that only the reference kernel has to take any.
  kReference,
};

class Suite {
 public:
  using Edit = std::function<void(Case&)>;

  /// The seed comes from the name of the running test, and `variation`.
  explicit Suite(Backend& backend, int variation = 0);

  /// An ordinary case, with aligned rows, that the tuned kernels should take.
  Case draw(Batch batch, Form form);
  void add(const Case& c) { cases_.push_back(c); }
  /// Adds an edited ordinary case for each batch size and form.
  void vary(const Edit& edit, std::initializer_list<Form> forms = kForms);
  Random& random() { return random_; }
  [[nodiscard]] const std::vector<Case>& cases() const { return cases_; }

  /// Forces each kernel on each case, twice, and reports failures to the running test.
  void check(Takers takers = Takers::kEveryKernel, int threads = 1) const;

 private:
  Backend* backend_;
  Random random_;
  std::vector<Case> cases_;
};

int from_environment(const char* name, int otherwise);

/// One case, with nothing but its types and format set, for each way in which the tuned CUDA
/// kernels read a weight that is neither dense nor int8 by row.
std::vector<Case> every_other_format();

Case with_format_of(const Case& format, Case c);
Case with_norm(Norm norm, DType weight_dtype, Case c);

/// Whether `kernel` takes an ordinary call of this kind, at any batch size.
bool takes_ordinary(Backend& backend, std::string_view kernel, Call call);

}  // namespace linfuse::test
