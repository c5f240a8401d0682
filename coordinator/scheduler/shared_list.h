#ifndef ANYSHARD_COORDINATOR_SCHEDULER_SHARED_LIST_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_SHARED_LIST_H_

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

namespace anyshard::scheduler {

// A list that never changes, and whose copies share their items.
template <typename T>
class SharedList {
 public:
  using value_type = T;
  using const_iterator = const T*;

  SharedList() = default;
  SharedList(std::initializer_list<T> items)
      : SharedList(std::vector<T>(items)) {}
  explicit SharedList(std::vector<T> items)
      : items_(std::make_shared<const std::vector<T>>(std::move(items))) {}

  size_t size() const { return items_ ? items_->size() : 0; }
  bool empty() const { return size() == 0; }
  const T* begin() const { return items_ ? items_->data() : nullptr; }
  const T* end() const { return begin() + size(); }

 private:
  std::shared_ptr<const std::vector<T>> items_;
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_SHARED_LIST_H_
