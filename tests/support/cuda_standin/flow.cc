// Where the threads that a branch parts meet again, and which code is in a loop with an `mma`.
#include "ptx.h"

namespace {

using Graph = std::vector<std::vector<int>>;

// The nodes that `starts` lead to, each after all those that it was first to reach.
std::vector<int> post_order(const Graph& graph, const std::vector<int>& starts) {
  std::vector<int> order;
  std::vector<bool> seen(graph.size());
  std::vector<std::pair<int, bool>> stack;
  for (int start : starts) stack.push_back({start, false});
  while (!stack.empty()) {
    auto [node, finished] = stack.back();
    stack.pop_back();
    if (finished) order.push_back(node);
    if (seen[node]) continue;
    seen[node] = true;
    stack.push_back({node, true});
    for (int other : graph[node]) stack.push_back({other, false});
  }
  return order;
}

// Cooper, Harvey and Kennedy's algorithm, on the reversed graph.
std::vector<int> post_dominators(const Graph& after, const Graph& before, int end) {
  std::vector<int> order = post_order(before, {end}), rank(after.size()), parent(after.size(), -1);
  for (size_t i = 0; i < order.size(); i++) rank[order[i]] = i;
  parent[end] = end;
  for (bool changed = true; changed;) {
    changed = false;
    for (int i = order.size() - 2; i >= 0; i--) {
      int common = -1;
      for (int other : after[order[i]]) {
        if (parent[other] < 0) continue;
        while (common >= 0 && common != other)
          rank[common] < rank[other] ? common = parent[common] : other = parent[other];
        common = other;
      }
      changed |= parent[order[i]] != common;
      parent[order[i]] = common;
    }
  }
  return parent;
}

}  // namespace

void analyse_flow(Kernel& kernel) {
  auto& code = kernel.code;
  int end = code.size();
  Graph after(end + 1), before(end + 1);
  auto exits = [&](int at) { return code[at].flow == Instruction::EXIT && code[at].guard < 0; };
  for (int at = 0; at < end; at++) {
    bool branches = code[at].flow == Instruction::BRANCH, guarded = code[at].guard >= 0;
    // Threads that leave early must not delay the meeting of the others.
    if (branches && guarded && exits(code[at].target)) code[at].flow = Instruction::EXIT;
    if (exits(at)) after[at] = {end};
    else if (code[at].flow != Instruction::BRANCH) after[at] = {at + 1};
    else if (guarded) after[at] = {code[at].target, at + 1};
    else after[at] = {code[at].target};
    for (int other : after[at]) before[other].push_back(at);
  }
  std::vector<int> rejoins = post_dominators(after, before, end);
  for (int at = 0; at < end; at++) code[at].rejoin = rejoins[at];

  for (int at = 0; at < end; at++) {
    if ((code[at].opcode != "mma" && code[at].opcode != "wgmma") || code[at].in_main_loop) continue;
    std::vector<bool> follows(end + 1);
    for (int other : post_order(after, after[at])) follows[other] = true;
    for (int other : post_order(before, before[at]))
      if (follows[other]) code[other].in_main_loop = true;
  }
}
