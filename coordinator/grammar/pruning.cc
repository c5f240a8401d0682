#include "coordinator/grammar/pruning.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace anyshard::grammar {
namespace {

using ShapeSet = absl::flat_hash_set<const Shape*>;

// The shapes of which every value of `alternative` holds a value. Null stands
// for one that it needs and cannot have.
std::vector<const Shape*> Needs(const Alternative& alternative) {
  std::vector<const Shape*> needs;
  if (const auto* array = std::get_if<Array>(&alternative)) {
    if (array->size.least > array->size.most) return {nullptr};
    needs = array->first;
    needs.push_back(array->rest);
    needs.resize(std::min<size_t>(needs.size(), array->size.least));
  } else if (const auto* object = std::get_if<Object>(&alternative)) {
    if (object->others.least > object->others.most) return {nullptr};
    if (object->others.least > 0)
      needs = {object->other_key, object->other_value};
    for (const Object::Property& property : object->properties) {
      if (property.required) needs.push_back(property.shape);
    }
  }
  return needs;
}

void DropOptional(const ShapeSet& possible, Alternative& alternative) {
  if (auto* array = std::get_if<Array>(&alternative)) {
    int64_t count = 0;
    while (count < std::min(std::ssize(array->first), array->size.most) &&
           possible.contains(array->first[count]))
      ++count;
    if (count < std::ssize(array->first) || count == array->size.most ||
        !possible.contains(array->rest))
      array->rest = nullptr;
    array->first.resize(count);
  } else if (auto* object = std::get_if<Object>(&alternative)) {
    for (Object::Property& property : object->properties) {
      if (!possible.contains(property.shape)) property.shape = nullptr;
    }
    if (!possible.contains(object->other_key) ||
        !possible.contains(object->other_value) || object->others.most == 0)
      object->other_key = object->other_value = nullptr;
  }
}

absl::Status Unsatisfiable(const ShapeSet& possible, const Shape* shape) {
  const auto error = [](const Shape* at, absl::string_view why) {
    return absl::InvalidArgumentError(
        absl::StrCat("it is unsatisfiable: at ", at->path, ", ", why));
  };
  for (ShapeSet seen; seen.insert(shape).second;) {
    const Shape* next = nullptr;
    if (!shape->alternatives.empty()) {
      for (const Shape* need : Needs(shape->alternatives[0])) {
        if (!possible.contains(need)) next = need;
      }
    }
    if (next == nullptr) return error(shape, "no value meets all the keywords");
    shape = next;
  }
  return error(shape, "every value must hold another like it");
}

}  // namespace

absl::Status Prune(Shapes& shapes) {
  ShapeSet possible;
  const auto is_possible = [&](const Alternative& alternative) {
    return std::ranges::all_of(Needs(alternative), [&](const Shape* need) {
      return possible.contains(need);
    });
  };
  // Shapes mostly need later ones, so that this takes few rounds.
  for (size_t before = SIZE_MAX;
       std::exchange(before, possible.size()) != possible.size();) {
    for (auto shape = shapes.rbegin(); shape != shapes.rend(); ++shape) {
      if (!possible.contains(&*shape) &&
          std::ranges::any_of(shape->alternatives, is_possible))
        possible.insert(&*shape);
    }
  }
  if (!possible.contains(&shapes.front()))
    return Unsatisfiable(possible, &shapes.front());
  for (Shape& shape : shapes) {
    std::erase_if(shape.alternatives, std::not_fn(is_possible));
    for (Alternative& alternative : shape.alternatives)
      DropOptional(possible, alternative);
  }
  return absl::OkStatus();
}

}  // namespace anyshard::grammar
