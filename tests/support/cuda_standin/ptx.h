// PTX as the parser leaves it, and the steps that its instructions decode to.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Lanes = u32;  // One bit for each thread of a warp.

constexpr int WARP = 32;

// Anything that a GPU would refuse, or whose result PTX leaves undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class To, class From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

struct Type {
  enum Kind { BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT, PREDICATE } kind;
  int bits;
  int parts = 1;  // 2 for f16x2.

  static const Type* named(const std::string& name);
  int bytes() const { return bits * parts / 8; }
  bool is_float() const { return kind == FLOAT || kind == BFLOAT; }
  // A register's upper bits hold anything, so each use extends the bits that its type names.
  u64 extend(u64 raw) const {
    int spare = 64 - bits * parts;
    return kind == SIGNED ? u64(i64(raw << spare) >> spare) : raw << spare >> spare;
  }
  double to_real(u64 raw) const;
  u64 from_real(double value) const;
};

// Immediates, special registers and the addresses of variables are registers too.
struct Operand {
  std::vector<int> registers;  // Several for `{a, b}` or `p|q`.
  i64 offset = 0;              // Of `[a+8]`.
  bool negated = false;
  std::string label;
};

struct Warp;
using Step = std::function<void(Warp&, Lanes)>;

struct Instruction {
  enum Flow { NEXT, BRANCH, EXIT, BARRIER } flow = NEXT;
  std::string text, opcode;
  std::vector<std::string> modifiers;  // A decoder takes each that it knows. None may be left.
  std::vector<Operand> operands;
  int guard = -1;
  bool guard_negated = false;

  Step step;
  int target = -1;  // Of a branch,
  int rejoin = -1;  // and where the threads that it parts meet again.
  bool in_main_loop = false;

  bool take(const std::string& modifier);
  std::string take_any(std::initializer_list<const char*> choices);
  Type take_type();
  int reg(size_t operand) const;
};

enum Special { TID, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, SINK, SPECIALS };

struct Kernel {
  struct Parameter {
    int offset, bytes;
  };
  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::map<int, u64> constants;  // By register.
  int registers = SPECIALS;
  int parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  int most_threads = 1024;
};

struct Module {
  int architecture = 0;  // 80 for sm_80.
  bool is_for_one_architecture = false;  // As sm_90a is.
  std::map<std::string, Kernel> kernels;
};

// Copies a global variable to the device, and returns its address.
using Placer = std::function<u64(const std::vector<u8>&)>;
Module parse_module(const std::string& text, const Placer& place);

void analyse_flow(Kernel& kernel);

// Each returns an empty step for an opcode that is not of its family.
Step decode_arithmetic(Instruction& instruction);
Step decode_transfer(Instruction& instruction);
Step decode_collective(Instruction& instruction);
Step decode_warpgroup(Instruction& instruction);
Step decode_pipeline(Instruction& instruction);
