#include "coordinator/grammar/schema.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "coordinator/grammar/exclusion.h"
#include "coordinator/grammar/keywords.h"
#include "coordinator/grammar/limits.h"
#include "coordinator/grammar/pruning.h"
#include "coordinator/grammar/scalars.h"

namespace anyshard::grammar {
namespace {

using jinja::Value;

// One way through all the anyOf and oneOf that apply to a value.
struct Branch {
  std::vector<Value> schemas;  // The value must satisfy their own keywords,
  std::vector<Value> rivals;   // and none of these.
  std::vector<absl::string_view> discriminators;  // Properties to write.
};

template <typename T>
void Extend(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

// Makes a shape for each set of schemas that apply to one value together. There
// are only so many sets, so recursion ends. The first error sticks.
class SchemaReader {
 public:
  SchemaReader(Value root, SchemaOptions options)
      : root_(root), options_(options) {}

  absl::StatusOr<Shapes> Read() && {
    jinja::Dict& objects = arena_.NewDict();
    arena_.Set(objects, "type", Value::String("object"));
    ShapeOf({root_, options_.only_objects ? Value::Object(objects) : Value()},
            "$");
    for (; !unread_.empty() && status_.ok(); unread_.pop_front()) {
      current_ = unread_.front().first;
      Fill(unread_.front().second);
    }
    for (const Rivalry& rivalry : rivalries_) {
      current_ = rivalry.shape;
      if (status_.ok() && !Rejects(root_, rivalry.rival,
                                   current_->alternatives[rivalry.alternative]))
        Refuse("oneOf",
               "unless its branches differ in type, in bounds or in a required "
               "constant: use anyOf");
    }
    if (status_.ok()) status_ = Prune(shapes_);
    if (!status_.ok()) return status_;
    return std::move(shapes_);
  }

 private:
  struct Rivalry {
    Shape* shape;
    size_t alternative;
    Value rival;
  };

  void Note(const absl::Status& status) {
    if (status.ok() || (options_.lenient && absl::IsUnimplemented(status)))
      return;
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat("at ", current_->path, ", ", status.message())));
  }
  void Refuse(absl::string_view keyword, absl::string_view reason) {
    Note(absl::UnimplementedError(
        absl::StrCat(keyword, " cannot be enforced ", reason)));
  }

  // Undefined schemas are passed over. The shape is filled later.
  const Shape* ShapeOf(std::vector<Value> schemas, absl::string_view step) {
    constexpr size_t kMaxPathBytes = 200;
    std::set<const void*> key;
    std::erase_if(schemas, [&](Value schema) {
      if (IsAbsent(schema) || (schema.is_bool() && !IsFalse(schema)))
        return true;
      if (schema.is_dict()) return !key.insert(schema.address()).second;
      key.insert(IsFalse(schema) ? nullptr : this);  // The second is malformed.
      return false;
    });
    Shape*& shape = known_[key];
    if (shape != nullptr) return shape;
    shape = &shapes_.emplace_back();
    if (current_ != nullptr) shape->path = current_->path;
    if (shape->path.size() + step.size() < kMaxPathBytes)
      absl::StrAppend(&shape->path, step);
    unread_.emplace_back(shape, std::move(schemas));
    return shape;
  }

  template <typename Pick>
  const Shape* ShapeOf(const Branch& branch, Pick pick,
                       absl::string_view step) {
    std::vector<Value> schemas(branch.schemas.size());
    std::ranges::transform(branch.schemas, schemas.begin(), pick);
    return ShapeOf(std::move(schemas), step);
  }

  // A schema of one keyword.
  Value Schema(absl::string_view keyword, Value value) {
    return jinja::WithEntry({}, keyword, value, arena_);
  }

  void Combine(std::vector<Branch>& branches,
               const std::vector<Branch>& others) {
    if (branches.size() * others.size() > kMaxAlternatives) {
      Note(absl::InvalidArgumentError(
          absl::StrCat("anyOf, oneOf and allOf make more than ",
                       kMaxAlternatives, " alternatives")));
    }
    if (!status_.ok()) return branches.clear();
    std::vector<Branch> product;
    for (const Branch& branch : branches) {
      for (const Branch& other : others) {
        Branch& both = product.emplace_back(branch);
        Extend(both.schemas, other.schemas);
        Extend(both.rivals, other.rivals);
        Extend(both.discriminators, other.discriminators);
      }
    }
    branches = std::move(product);
  }

  std::vector<Branch> Expand(Value schema) {
    // That is how some writers spell false.
    if (const Value other = schema["not"];
        other.is_dict() && EntriesOf(other).empty())
      return {};
    Note(CheckKeywords(schema));
    if (!status_.ok() || IsFalse(schema)) return {};
    std::vector<Branch> branches(1);
    if (!schema.is_dict()) return branches;
    if (!expanding_.insert(schema.address()).second)
      Note(absl::InvalidArgumentError("$ref leads back to the same schema"));
    if (schema["$id"].is_string() && schema.address() != root_.address())
      Refuse("$id", "below the root, where it changes what $ref means");
    if (HasAssertions(schema)) branches[0].schemas = {schema};
    if (const Value name = schema["discriminator"]["propertyName"];
        name.is_string())
      branches[0].discriminators = {name.text()};
    if (const Value reference = schema["$ref"]; reference.is_string()) {
      const Value target = Resolve(root_, reference.text());
      if (IsAbsent(target)) {
        Note(absl::InvalidArgumentError(
            absl::StrCat("$ref ", reference.text().substr(0, 200),
                         " is not a JSON pointer into this schema")));
      }
      Combine(branches, Expand(target));
    }
    for (const Value part : ItemsOf(schema["allOf"]))
      Combine(branches, Expand(part));
    if (schema["anyOf"].is_list())
      Combine(branches, ExpandEach(schema["anyOf"].items(), false));
    if (schema["oneOf"].is_list())
      Combine(branches, ExpandEach(schema["oneOf"].items(), true));
    expanding_.erase(schema.address());
    return branches;
  }

  std::vector<Branch> ExpandEach(Value::Items options, bool exclusive) {
    std::vector<Branch> all;
    for (const Value& option : options) {
      for (Branch& branch : Expand(option)) {
        for (const Value& other : exclusive ? options : Value::Items()) {
          if (&other != &option) branch.rivals.push_back(other);
        }
        all.push_back(std::move(branch));
      }
    }
    return all;
  }

  void Fill(const std::vector<Value>& schemas) {
    std::vector<Branch> branches(1);
    for (const Value schema : schemas) Combine(branches, Expand(schema));
    for (const Branch& branch : branches) {
      const size_t first = current_->alternatives.size();
      AddAlternatives(branch);
      current_->is_any |= branch.schemas.empty() && branch.rivals.empty();
      for (size_t i = first; i < current_->alternatives.size(); ++i) {
        for (const Value rival : branch.rivals)
          rivalries_.push_back({current_, i, rival});
      }
    }
  }

  void AddAlternatives(const Branch& branch) {
    std::vector<Alternative>& out = current_->alternatives;
    Types types = kAllTypes;
    Types implied = 0;
    for (const Value schema : branch.schemas) {
      types &= StatedTypes(schema);
      implied |= ImpliedTypes(schema);
    }
    for (const Value& schema : branch.schemas) {
      const Value constant = schema["const"];
      if (IsAbsent(constant) && IsAbsent(schema["enum"])) continue;
      for (const Value value : IsAbsent(constant)
                                   ? schema["enum"].items()
                                   : Value::Items(&constant, 1)) {
        // A long list is not searched for its own items.
        const auto allows = [&](const Value& other) {
          return (&other == &schema && IsAbsent(constant)) ||
                 IsListed(value, other);
        };
        if ((TypeOf(value) & types) != 0 &&
            std::ranges::all_of(branch.schemas, allows))
          AddConstant(branch, value);
      }
      return;
    }
    // Whoever gives only `properties` means an object.
    if (types == kAllTypes && implied != 0) types = implied;
    if ((types & kNull) != 0) out.emplace_back(Constant{Value::None()});
    if ((types & kBoolean) != 0) {
      for (const bool value : {true, false})
        out.emplace_back(Constant{Value::Bool(value)});
    }
    if ((types & kNumber) != 0)
      Note(AddNumbers(branch.schemas, (types & kFraction) == 0, out));
    if ((types & kString) != 0) Note(AddStrings(branch.schemas, out));
    if ((types & kArray) != 0) out.emplace_back(ArrayOf(branch));
    if ((types & kObject) != 0) out.emplace_back(ObjectOf(branch));
  }

  // A list or an object becomes one more schema, so that all others still hold.
  void AddConstant(Branch branch, Value value) {
    if (!value.is_list() && !value.is_dict())
      return Note(
          AddIfWithinBounds(branch.schemas, value, current_->alternatives));
    jinja::Dict& schema = arena_.NewDict();
    std::vector<Value> list;
    if (value.is_list()) {
      for (const Value item : value.items())
        list.push_back(Schema("const", item));
      arena_.Set(schema, "prefixItems", arena_.NewList(list));
      arena_.Set(schema, "minItems", Value::Int(std::ssize(list)));
      arena_.Set(schema, "items", Value::Bool(false));
    } else {
      jinja::Dict& properties = arena_.NewDict();
      for (const auto& [key, entry] : EntriesOf(value)) {
        arena_.Set(properties, key, Schema("const", entry));
        list.push_back(key);
      }
      arena_.Set(schema, "properties", Value::Object(properties));
      arena_.Set(schema, "required", arena_.NewList(list));
      arena_.Set(schema, "additionalProperties", Value::Bool(false));
    }
    branch.schemas.insert(branch.schemas.begin(), Value::Object(schema));
    current_->alternatives.push_back(
        value.is_list() ? Alternative(ArrayOf(branch)) : ObjectOf(branch));
  }

  Array ArrayOf(const Branch& branch) {
    Array array = {.size = CountOf(branch.schemas, "minItems", "maxItems")};
    size_t first = 0;
    for (const Value schema : branch.schemas) {
      first = std::max(first, PrefixOf(schema).size());
      if (schema["uniqueItems"].is_bool() && !IsFalse(schema["uniqueItems"]) &&
          array.size.most > 1)
        Refuse("uniqueItems", "by a grammar: use a list in place of a set");
    }
    for (size_t i = 0; i <= first; ++i) {
      const Shape* item = ShapeOf(
          branch, [i](Value schema) { return SchemaOfItem(schema, i); },
          i < first ? absl::StrCat("[", i, "]") : "[]");
      if (i < first) array.first.push_back(item);
      array.rest = item;
    }
    return array;
  }

  Object ObjectOf(const Branch& branch) {
    std::vector<absl::string_view> names;
    absl::flat_hash_set<absl::string_view> listed, required;
    bool is_open = true;  // By default, only if it lists no properties.
    for (const Value schema : branch.schemas) {
      for (const auto& [key, unused] : EntriesOf(schema["properties"])) {
        if (listed.insert(key.text()).second) names.push_back(key.text());
      }
      is_open &= IsAbsent(schema["properties"]) ||
                 !IsAbsent(schema["additionalProperties"]);
    }
    for (const Value schema : branch.schemas) {
      for (const Value key : ItemsOf(schema["required"])) {
        required.insert(key.text());
        if (listed.insert(key.text()).second) names.push_back(key.text());
      }
    }
    required.insert(branch.discriminators.begin(), branch.discriminators.end());
    Object object;
    for (const absl::string_view name : names) {
      object.properties.push_back(
          {name,
           ShapeOf(
               branch,
               [name](Value schema) { return SchemaOfEntry(schema, name); },
               absl::StrCat(".", name)),
           required.contains(name)});
    }
    AddOthers(branch, is_open, object);
    BoundSize(CountOf(branch.schemas, "minProperties", "maxProperties"),
              object);
    return object;
  }

  void AddOthers(const Branch& branch, bool is_open, Object& object) {
    std::vector<Value> keys, values;
    for (const Value schema : branch.schemas) {
      const Value names = schema["propertyNames"];
      const auto patterns = EntriesOf(schema["patternProperties"]);
      const bool names_are_free =
          !names.is_dict()
              ? !IsFalse(names)
              : EntriesOf(names).size() ==
                    (names["type"].is_string() && StatedTypes(names) == kString
                         ? 1
                         : 0);
      if (!object.properties.empty() && !names_are_free)
        Refuse("propertyNames", "together with properties or required");
      if (patterns.size() > (object.properties.empty() ? 1 : 0))
        Refuse(
            "patternProperties",
            "with several patterns, or together with properties or required");
      if (!names_are_free) keys.push_back(names);
      if (!patterns.empty())
        keys.push_back(Schema("pattern", patterns[0].first));
      values.push_back(patterns.empty() ? schema["additionalProperties"]
                                        : patterns[0].second);
    }
    if (!is_open && (keys.empty() || !object.properties.empty())) return;
    keys.push_back(strings_);
    object.other_key = ShapeOf(std::move(keys), ".<name>");
    object.other_value = ShapeOf(std::move(values), ".*");
  }

  // A grammar cannot count optional properties cheaply, or tell names apart.
  void BoundSize(Count size, Object& object) {
    const int64_t required = std::ranges::count(object.properties, true,
                                                &Object::Property::required);
    if (size.least > required &&
        (size.least > 1 || !object.properties.empty())) {
      Refuse("minProperties",
             "unless as many are required, or it is 1 and none are listed");
    } else if (size.least > required) {
      object.others.least = 1;
    }
    if (size.most < std::ssize(object.properties)) {
      Refuse("maxProperties", "if more are listed");
    } else if (size.is_bounded()) {
      object.others.most = size.most - std::ssize(object.properties);
    }
  }

  const Value root_;
  const SchemaOptions options_;
  jinja::Arena arena_;  // For the schemas that it makes up.
  const Value strings_ = Schema("type", Value::String("string"));
  Shapes shapes_;
  std::map<std::set<const void*>, Shape*> known_;
  std::deque<std::pair<Shape*, std::vector<Value>>> unread_;
  Shape* current_ = nullptr;
  absl::flat_hash_set<const void*> expanding_;
  std::vector<Rivalry> rivalries_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Shapes> ReadSchema(Value schema, SchemaOptions options) {
  return SchemaReader(schema, options).Read();
}

}  // namespace anyshard::grammar
