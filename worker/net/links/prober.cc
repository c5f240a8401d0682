#include "worker/net/links/prober.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "worker/net/links/probe.h"

namespace anyshard::links {
namespace {

constexpr size_t kMaxRemembered = 4096;
constexpr int64_t kHeaderBytes = sizeof(ProbeHeader);

bool SameProcess(const v1::Watch::Peer& a, const v1::Watch::Peer& b) {
  return a.incarnation() == b.incarnation() &&
         a.contact().host() == b.contact().host() &&
         a.contact().port() == b.contact().port() &&
         a.contact().key() == b.contact().key();
}

}  // namespace

void Prober::Watch(const v1::Watch& watch) {
  timeout_seconds_ = std::max(2 * Seconds(kTick), watch.timeout_seconds());
  std::map<uint64_t, Peer> former = std::exchange(peers_, {});
  for (const v1::Watch::Peer& watched : watch.peers()) {
    if (peers_.contains(watched.worker())) continue;
    const auto old = former.find(watched.worker());
    const auto known = remembered_.find(watched.incarnation());
    if (old != former.end() && SameProcess(old->second.watched, watched)) {
      peers_.insert(former.extract(old));  // Pointers to it stay valid.
    } else if (known != remembered_.end()) {
      peers_[watched.worker()].gauge = known->second;
    }
    peers_[watched.worker()].watched = watched;
  }
  for (auto& [id, peer] : former) {
    for (Line& line : peer.lines) HangUp(line);
    if (bursting_ == &peer) bursting_ = nullptr;
  }
  for (auto& [id, peer] : peers_) Tend(peer, 0);
}

void Prober::OnReady(int fd) {
  const auto it = owners_.find(fd);
  if (it == owners_.end()) return;
  Peer& peer = *it->second;
  Line& line = peer.lines[peer.lines[0].socket.get() == fd ? 0 : 1];
  if (line.asking) Write(peer, line);
  if (line.socket) Read(peer, line);
}

void Prober::Tick(Clock::duration elapsed) {
  const double seconds = Seconds(std::min(elapsed, 2 * kTick));
  for (auto& [id, peer] : peers_) Tend(peer, seconds);
}

v1::LinkReport Prober::TakeNews() { return std::exchange(news_, {}); }

void Prober::Tend(Peer& peer, double seconds) {
  const double interval = std::min(timeout_seconds_ / 5, 1.0);
  auto& [first, second] = peer.lines;
  peer.silent_seconds += seconds;
  peer.seconds_to_dial -= seconds;
  for (Line& line : peer.lines) {
    line.quiet_seconds += seconds;
    if (line.asking && line.quiet_seconds >= timeout_seconds_) HangUp(line);
  }
  if (!first.socket) std::swap(first, second);

  if (!first.socket || (first.asking && first.quiet_seconds >= interval)) {
    if (bursting_ == &peer) bursting_ = nullptr;
    if (peer.seconds_to_dial <= 0) {
      peer.seconds_to_dial = std::min(interval, 0.5);
      Dial(peer, first.socket ? second : first);
    }
  } else if (!first.asking) {
    GoOnMeasuring(peer);
    if (first.socket && !first.asking && first.quiet_seconds >= interval) {
      Ask(peer, first, 0);
    }
  }
  Review(peer);
}

void Prober::Dial(Peer& peer, Line& line) {
  HangUp(line);
  const v1::Contact& contact = peer.watched.contact();
  line.socket = links::Dial(contact.host(), contact.port());
  if (!line.socket) return;
  owners_[line.socket.get()] = &peer;
  Ask(peer, line, 0);
}

void Prober::HangUp(Line& line) {
  owners_.erase(line.socket.get());
  line = {};
}

void Prober::Ask(Peer& peer, Line& line, int64_t filler_bytes) {
  line.asking = true;
  line.filler_bytes = filler_bytes;
  line.bytes_sent = 0;
  line.quiet_seconds = 0;
  line.began = Clock::now();
  Write(peer, line);
}

void Prober::Write(const Peer& peer, Line& line) {
  // Never written, so that it takes no memory.
  static std::array<char, 256 << 10> zeros;
  const int64_t total = kHeaderBytes + line.filler_bytes;
  if (line.bytes_sent == total) return;
  const ProbeHeader header = {
      .key = peer.watched.contact().key(),
      .filler_bytes = static_cast<uint64_t>(line.filler_bytes)};
  // A bounded share, so that others get their turn.
  for (int i = 0; i < 8 && line.bytes_sent < total; ++i) {
    const ssize_t sent =
        line.bytes_sent < kHeaderBytes
            ? send(line.socket.get(),
                   reinterpret_cast<const char*>(&header) + line.bytes_sent,
                   kHeaderBytes - line.bytes_sent, MSG_NOSIGNAL)
            : send(line.socket.get(), zeros.data(),
                   std::min(total - line.bytes_sent, std::ssize(zeros)),
                   MSG_NOSIGNAL);
    if (Ended(sent)) return HangUp(line);
    if (sent < 0) break;
    line.bytes_sent += sent;
  }
  poller_.Set(line.socket,
              line.bytes_sent < total ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

void Prober::Read(Peer& peer, Line& line) {
  char answer = 0;
  const ssize_t got = recv(line.socket.get(), &answer, 1, 0);
  if (got < 0 && !Ended(got)) return;
  const bool done =
      answer == kDone && line.bytes_sent == kHeaderBytes + line.filler_bytes;
  const bool progress = answer == kProgress && line.filler_bytes > 0;
  if (!line.asking || !(done || progress)) return HangUp(line);
  peer.silent_seconds = 0;
  line.quiet_seconds = 0;
  if (progress) return;

  if (line.proven) {
    peer.gauge.Record(line.filler_bytes, Seconds(Clock::now() - line.began));
  }
  line.proven = true;
  line.asking = false;
  auto& [first, second] = peer.lines;
  if (&line == &second) std::swap(first, second);
  HangUp(second);
  GoOnMeasuring(peer);
  Review(peer);
}

void Prober::GoOnMeasuring(Peer& peer) {
  if (peer.gauge.latency_seconds() == 0) {
    Ask(peer, peer.lines[0], 0);
  } else if (!peer.watched.measure() || peer.gauge.bytes_per_second() > 0) {
    if (bursting_ == &peer) bursting_ = nullptr;
  } else if (bursting_ == nullptr || bursting_ == &peer) {
    bursting_ = &peer;
    Ask(peer, peer.lines[0], peer.gauge.burst_bytes());
  }
}

void Prober::Review(Peer& peer) {
  v1::Link link;
  link.set_worker(peer.watched.worker());
  link.set_broken(peer.silent_seconds >= timeout_seconds_ ||
                  (peer.reported.broken() && peer.silent_seconds > 0));
  link.set_latency_seconds(peer.gauge.latency_seconds());
  link.set_bytes_per_second(peer.gauge.bytes_per_second());
  const bool complete =
      link.latency_seconds() > 0 &&
      (!peer.watched.measure() || link.bytes_per_second() > 0);
  const bool new_figures =
      complete && (link.latency_seconds() != peer.reported.latency_seconds() ||
                   link.bytes_per_second() != peer.reported.bytes_per_second());
  if (!new_figures && link.broken() == peer.reported.broken()) return;
  Remember(peer);
  peer.reported = link;
  *news_.add_links() = std::move(link);
}

void Prober::Remember(const Peer& peer) {
  const uint64_t incarnation = peer.watched.incarnation();
  if (!remembered_.insert_or_assign(incarnation, peer.gauge).second) return;
  remembered_order_.push_back(incarnation);
  if (remembered_order_.size() <= kMaxRemembered) return;
  remembered_.erase(remembered_order_.front());
  remembered_order_.pop_front();
}

}  // namespace anyshard::links
