#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_ORDERS_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_ORDERS_H_

#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"
#include "coordinator/membership/worker_id.h"

namespace anyshard::membership {

struct Order {
  WorkerId worker;
  // A message to send, or the reason to close the worker's connection with.
  std::variant<v1::CoordinatorMessage, absl::Status> action;
};

// Appends an order to send a message, and returns that to be filled in.
inline v1::CoordinatorMessage& Tell(WorkerId id, std::vector<Order>& orders) {
  orders.push_back({id, v1::CoordinatorMessage()});
  return std::get<v1::CoordinatorMessage>(orders.back().action);
}

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_ORDERS_H_
