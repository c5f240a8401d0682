#ifndef ANYSHARD_COORDINATOR_TEXT_JSON_FIELD_H_
#define ANYSHARD_COORDINATOR_TEXT_JSON_FIELD_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/base/json.h"

namespace anyshard::text {

// A place in a JSON document, which need not exist; null counts as absent.
// A getter that meets the wrong type returns a harmless value and records an
// error that names the place, so a reader checks once, when it is done.
class JsonField {
 public:
  // Both must outlive this and every field below it. `error` keeps the first.
  JsonField(const Json& root, absl::Status& error);

  JsonField operator[](absl::string_view key) const;

  bool ok() const { return error_->ok(); }
  bool present() const;
  bool is_list() const;
  bool is_object() const;
  const Json* value() const { return present() ? value_ : nullptr; }

  bool Bool(bool if_absent) const;
  int64_t Int(int64_t min, int64_t max) const;
  double Number(double min, double max) const;
  absl::string_view String() const;
  absl::string_view Character() const;   // A string of exactly one.
  std::vector<JsonField> Items() const;  // None if absent.
  JsonField Item(size_t index) const;    // Of a list that has it.

  // Records that this field `problem`, such as "is empty".
  void Fail(absl::string_view problem) const;
  void Fail(const absl::Status& cause) const;
  // Records that it must be `what`, such as "a list", and what it is instead.
  void Expected(absl::string_view what) const;

  // Records that its value is not implemented, and `hint`s at what is.
  void Refuse(absl::string_view hint) const;

 private:
  JsonField(const Json* value, std::string path, absl::Status* error);

  std::string Describe() const;

  const Json* value_;
  std::string path_;
  absl::Status* error_;
};

}  // namespace anyshard::text

#endif  // ANYSHARD_COORDINATOR_TEXT_JSON_FIELD_H_
