#ifndef ANYSHARD_COORDINATOR_GRAMMAR_EXCLUSION_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_EXCLUSION_H_

#include "coordinator/grammar/shape.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::grammar {

// Whether `schema`, a part of `root`, rejects every value of `alternative`, as
// all other branches of a oneOf must. It goes by types, constants, bounds and
// required properties, and is false if those do not tell.
bool Rejects(jinja::Value root, jinja::Value schema,
             const Alternative& alternative);

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_EXCLUSION_H_
