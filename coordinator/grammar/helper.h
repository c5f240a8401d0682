// The processes in which XGrammar runs. It has no limits of its own on time,
// memory or stack, and a thread cannot be stopped, so each grammar gets a
// process. They are forks of one helper, which has prepared the vocabulary.

#ifndef ANYSHARD_COORDINATOR_GRAMMAR_HELPER_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_HELPER_H_

namespace anyshard::grammar {

// The program's only argument, when the coordinator starts it as the helper.
inline constexpr char kHelperCommand[] = "grammar-helper";

// What `main` must then return. Standard input is a Channel, which brings a
// Vocabulary and then a channel for each grammar. Each of those brings a Form
// and then Queries. Every process ends when its channel does.
int HelperMain();

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_HELPER_H_
