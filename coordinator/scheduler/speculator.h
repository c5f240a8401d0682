// The scheduler's part that adds guesses to steps, and takes them back.
//
// A chunk's guesses take the places of the tokens to come. Where one is wrong,
// the sequence is cut back: later chunks write over what the cache has of it.
// Recurrent state cannot be written over, so a chunk with guesses borrows a
// snapshot for the state before them. After a cut that is restored, and the
// right guesses run once more.

#ifndef ANYSHARD_COORDINATOR_SCHEDULER_SPECULATOR_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_SPECULATOR_H_

#include <cstdint>
#include <optional>
#include <span>

#include "anyshard/v1/admin.pb.h"
#include "coordinator/scheduler/options.h"
#include "coordinator/scheduler/sequence_state.h"
#include "coordinator/speculation/tuner.h"

namespace anyshard::scheduler {

// Adds the counts of `more`.
void AddUp(const v1::SpeculationStatus& more, v1::SpeculationStatus& total);

class Speculator {
 public:
  // Borrows all arguments. Without options.speculation it only counts.
  Speculator(const SchedulerOptions& options, const Line& running,
             KvCache& cache, SnapshotPool& snapshots)
      : options_(options),
        running_(running),
        cache_(cache),
        snapshots_(snapshots) {}

  // With one stage, a step can be planned before the draws of the `last` are
  // known, but then it can have no guesses. Whether those are worth waiting
  // for.
  bool ShouldWaitFor(const StepInFlight& last) const;

  // Gives the chunks of a step the guesses that pay, up to `room` tokens, and
  // asks the model's drafter for the next.
  void AddGuesses(int room, v1::Step& step, StepInFlight& flight);
  // For a step that would be empty, while a pipeline has stages that idle: adds
  // a chunk that takes a sequence's guesses in flight for right, and goes on.
  void RunAhead(int steps_in_flight, int room, v1::Step& step,
                StepInFlight& flight);

  // Takes a chunk's draws, which have been added to its sequence, and cuts that
  // back if need be. False if they do not fit its guesses.
  bool Settle(const StepInFlight::Entry& entry);
  // For a chunk whose draws count for nothing.
  void Discard(const StepInFlight::Entry& entry);
  // Comes when all of a step's replies are in.
  void Time(const StepInFlight& flight, TimePoint now);
  // Drops a sequence's guesses, and frees its checkpoints.
  void Forget(SequenceState& sequence);

  const v1::SpeculationStatus& counts() const { return counts_; }

 private:
  int MostCheckpoints() const;
  // How many more positions it has a use for.
  int RoomLeftIn(const SequenceState& sequence) const;
  speculation::Draft DraftFor(SequenceState& sequence, int most) const;
  speculation::Tuner::Load LoadOf(int tokens, int room) const;
  // Takes their pages, and returns how many of them it got.
  int Reserve(SequenceState& sequence, int positions);
  // Adds as many as there is memory for.
  void Append(std::span<const speculation::Guess> guesses, v1::Chunk& chunk,
              StepInFlight::Entry& entry, uint64_t step);
  void AskForProposals(v1::Step& step, StepInFlight& flight);
  void CutBack(SequenceState& sequence);
  void Count(const StepInFlight::Entry& entry, int tokens);

  const SchedulerOptions& options_;
  const Line& running_;
  KvCache& cache_;
  SnapshotPool& snapshots_;
  speculation::Tuner tuner_;
  TimePoint last_end_;  // Of a step.
  v1::SpeculationStatus counts_;
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_SPECULATOR_H_
