// Instructions that each thread runs on its own registers. `approx` forms are computed exactly.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "machine.h"

double Type::to_real(u64 raw) const {
  if (bits == 32) return bits_as<float>(raw);
  if (bits == 64) return bits_as<double>(raw);
  return kind == BFLOAT ? bits_as<float>(u32(raw << 16)) : float(bits_as<_Float16>(raw));
}

u64 Type::from_real(double value) const {
  if (bits == 32) return bits_as<u32>(float(value));
  if (bits == 64) return bits_as<u64>(value);
  if (std::isnan(value)) return 0x7FFF;
  if (kind == FLOAT)
    return bits_as<uint16_t>(float(value) == value ? _Float16(float(value)) : _Float16(value));
  u32 wide = bits_as<u32>(float(value));
  return (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
}

namespace {

using i128 = __int128;

// `compute` takes a thread's value of each operand after the first.
template <int COUNT, class Compute>
Step each_thread(const Instruction& instruction, Compute compute) {
  if (instruction.operands.size() != COUNT + 1) throw Fault("a wrong number of operands");
  std::array<int, 5> at{};
  for (int i = 0; i <= COUNT; i++) at[i] = instruction.reg(i);
  for (const Operand& operand : instruction.operands)
    if (operand.negated) throw Fault("a negated operand");
  return [=](Warp& warp, Lanes lanes) {
    u64 *d = warp[at[0]], *a = warp[at[1]], *b = warp[at[2]], *c = warp[at[3]], *e = warp[at[4]];
    for_lanes(lanes, [&](int i) {
      if constexpr (COUNT == 1) d[i] = compute(a[i]);
      if constexpr (COUNT == 2) d[i] = compute(a[i], b[i]);
      if constexpr (COUNT == 3) d[i] = compute(a[i], b[i], c[i]);
      if constexpr (COUNT == 4) d[i] = compute(a[i], b[i], c[i], e[i]);
    });
  };
}

// The modifiers that change a float's result.
struct Rounding {
  int direction = FE_TONEAREST;
  bool flushes, saturates;

  explicit Rounding(Instruction& instruction)
      : flushes(instruction.take("ftz")), saturates(instruction.take("sat")) {
    std::string name = instruction.take_any({"rn", "rz", "rm", "rp", "approx", "full"});
    if (name == "rz") direction = FE_TOWARDZERO;
    if (name == "rm") direction = FE_DOWNWARD;
    if (name == "rp") direction = FE_UPWARD;
  }

  double flushed(double value, Type type) const {
    return flushes && type.bits == 32 && std::abs(value) < 0x1p-126 ? value * 0 : value;
  }

  u64 result(double value, Type type) const {
    return type.from_real(flushed(saturates ? std::fmin(std::fmax(value, 0), 1) : value, type));
  }

  Step around(Step step) const {
    if (direction == FE_TONEAREST) return step;
    return [step, direction = direction](Warp& warp, Lanes lanes) {
      std::fesetround(direction);
      step(warp, lanes);
      std::fesetround(FE_TONEAREST);
    };
  }
};

// In f64 and then rounded, which for one operation on narrower floats is correct rounding.
template <int COUNT, class Compute>
Step on_floats(Instruction& instruction, Type type, Compute compute) {
  Rounding rounding(instruction);
  if (type.bits == 32 && !rounding.flushes && !rounding.saturates)
    return rounding.around(each_thread<COUNT>(instruction, [=](auto... raw) {
      return bits_as<u32>(float(compute(double(bits_as<float>(raw))...)));
    }));
  return rounding.around(each_thread<COUNT>(instruction, [=](auto... raw) {
    u64 packed = 0;
    for (int shift = 0; shift < type.parts * type.bits; shift += type.bits)
      packed |= rounding.result(compute(rounding.flushed(type.to_real(raw >> shift), type)...), type)
                << shift;
    return packed;
  }));
}

Step float_operation(Instruction& in, Type type) {
  const std::string& op = in.opcode;
  if (op == "add") return on_floats<2>(in, type, std::plus<double>());
  if (op == "sub") return on_floats<2>(in, type, std::minus<double>());
  if (op == "mul") return on_floats<2>(in, type, std::multiplies<double>());
  if (op == "div") return on_floats<2>(in, type, std::divides<double>());
  if (op == "fma" && type.bits == 32)
    return on_floats<3>(in, type, [](float a, float b, float c) { return std::fmaf(a, b, c); });
  if (op == "fma") return on_floats<3>(in, type, [](auto... x) { return std::fma(x...); });
  if (op == "copysign")
    return on_floats<2>(in, type, [](double sign, double x) { return std::copysign(x, sign); });
  if (op == "min" || op == "max")
    return on_floats<2>(in, type, [keeps = in.take("NaN"), least = op == "min"](double a, double b) {
      if (std::isnan(a) || std::isnan(b)) return keeps ? a + b : std::isnan(a) ? b : a;
      return (a == b ? std::signbit(a) : a < b) == least ? a : b;
    });
  static const std::map<std::string, double (*)(double)> unary = {
      {"neg", [](double x) { return -x; }},
      {"rcp", [](double x) { return 1 / x; }},
      {"rsqrt", [](double x) { return 1 / std::sqrt(x); }},
      {"abs", fabs}, {"sqrt", sqrt}, {"ex2", exp2}, {"lg2", log2},
      {"sin", sin},  {"cos", cos},   {"tanh", tanh}};
  return unary.count(op) ? on_floats<1>(in, type, unary.at(op)) : Step();
}

i128 whole(Type type, u64 raw) {
  return type.kind == Type::SIGNED ? i128(i64(type.extend(raw))) : i128(type.extend(raw));
}

Step multiply(Instruction& in, Type type) {
  std::string half = in.take_any({"lo", "hi", "wide"});
  if (half.empty()) throw Fault("neither lo, hi nor wide");
  auto product = [=, shift = half == "hi" ? type.bits : 0](u64 a, u64 b) {
    return u64((unsigned __int128)whole(type, a) * whole(type, b) >> shift);
  };
  if (in.opcode == "mul") return each_thread<2>(in, product);
  return each_thread<3>(in, [=](u64 a, u64 b, u64 c) { return product(a, b) + c; });
}

Step permute_bytes(Instruction& in) {
  return each_thread<3>(in, [](u64 a, u64 b, u64 picks) {
    u64 bytes = u32(a) | b << 32, result = 0;
    for (int i = 0; i < 4; i++, picks >>= 4) {
      u8 byte = bytes >> (picks & 7) * 8;
      result |= u64(picks & 8 ? u8(int8_t(byte) >> 7) : byte) << i * 8;
    }
    return result;
  });
}

u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

Step bit_operation(Instruction& in, Type type) {
  const std::string& op = in.opcode;
  if (op == "and") return each_thread<2>(in, std::bit_and<u64>());
  if (op == "or") return each_thread<2>(in, std::bit_or<u64>());
  if (op == "xor") return each_thread<2>(in, std::bit_xor<u64>());
  if (op == "not") return each_thread<1>(in, std::bit_not<u64>());
  if (op == "prmt") return permute_bytes(in);
  if (op == "shl") return each_thread<2>(in, [](u64 a, u32 n) { return n < 64 ? a << n : 0; });
  if (op == "shr")
    return each_thread<2>(in, [=](u64 a, u32 n) { return whole(type, a) >> std::min(n, 64u); });
  if (op == "popc")
    return each_thread<1>(in, [=](u64 a) { return __builtin_popcountll(type.extend(a)); });
  if (op == "clz")
    return each_thread<1>(in, [=](u64 a) {
      return type.extend(a) ? __builtin_clzll(type.extend(a)) - 64 + type.bits : type.bits;
    });
  if (op == "shf" && in.take("wrap"))
    return each_thread<3>(in, [left = in.take_any({"l", "r"}) == "l"](u32 a, u64 b, u64 n) {
      return left ? (b << 32 | a) << n % 32 >> 32 : (b << 32 | a) >> n % 32;
    });
  if (op == "bfe")
    return each_thread<3>(in, [=](u64 a, u8 start, u8 length) -> u64 {
      u64 field = u64(whole(type, a) >> std::min<int>(start, 64)) & low_bits(length);
      bool negative = type.kind == Type::SIGNED && length && field >> std::min(length - 1, 63) & 1;
      return negative ? field | ~low_bits(length) : field;
    });
  if (op == "bfi")
    return each_thread<4>(in, [](u64 field, u64 b, u8 start, u8 length) {
      u64 mask = start < 64 ? low_bits(length) << start : 0;
      return (b & ~mask) | (field << start % 64 & mask);
    });
  return {};
}

Step on_integer_pairs(Instruction& in, Type half) {
  if (in.opcode != "add" && in.opcode != "min" && in.opcode != "max") return {};
  auto one = [=, adds = in.opcode == "add", least = in.opcode == "min"](u64 a, u64 b) -> uint16_t {
    return adds ? a + b : (whole(half, a) < whole(half, b)) == least ? a : b;
  };
  return each_thread<2>(in, [=](u64 a, u64 b) { return one(a, b) | u64(one(a >> 16, b >> 16)) << 16; });
}

Step integer_operation(Instruction& in, Type type) {
  const std::string& op = in.opcode;
  if (type.parts == 2) return on_integer_pairs(in, {type.kind, type.bits});
  if (op == "add") return each_thread<2>(in, std::plus<u64>());
  if (op == "sub") return each_thread<2>(in, std::minus<u64>());
  if (op == "neg") return each_thread<1>(in, std::negate<u64>());
  if (op == "mul" || op == "mad") return multiply(in, type);
  if (op == "abs") return each_thread<1>(in, [=](u64 a) { return whole(type, a) < 0 ? -a : a; });
  if (op == "min" || op == "max")
    return each_thread<2>(in, [=, least = op == "min", relu = in.take("relu")](u64 a, u64 b) {
      u64 chosen = (whole(type, a) < whole(type, b)) == least ? a : b;
      return relu && whole(type, chosen) < 0 ? 0 : chosen;
    });
  if (op == "div" || op == "rem")
    return each_thread<2>(in, [=, divides = op == "div"](u64 a, u64 b) {
      i128 left = whole(type, a), right = whole(type, b);
      return !right ? -1 : divides ? left / right : left % right;  // A GPU does not trap.
    });
  return bit_operation(in, type);
}

Step set_predicate(Instruction& in) {
  enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
  static const std::map<std::string, int> relations = {
      {"lt", 1},  {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},
      {"lo", 1},  {"ls", 3},   {"hi", 4},   {"hs", 6},   {"num", 7},  {"nan", 8},
      {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  int accepted = relations.at(in.modifiers.at(0));
  in.modifiers.erase(in.modifiers.begin());
  Type type = in.take_type();
  Rounding rounding(in);
  std::vector<int> results = in.operands.at(0).registers;
  std::string joined = in.take_any({"and", "or", "xor"});
  if (int(results.size()) != type.parts || in.operands.size() != 3u + !joined.empty())
    throw Fault("no such form");
  int other = in.reg(in.operands.size() - 1);
  bool negated = in.operands.back().negated;
  auto join = [how = joined[0]](bool a, bool b) { return !how ? a : how == 'a' ? a && b : how == 'o' ? a || b : a != b; };
  auto order = [](auto a, auto b) { return a < b ? LESS : a > b ? GREATER : a == b ? EQUAL : UNORDERED; };
  return [=, a = in.reg(1), b = in.reg(2)](Warp& warp, Lanes lanes) {
    for (int part = 0; part < type.parts; part++) {
      auto real = [&](u64 raw) { return rounding.flushed(type.to_real(raw >> 16 * part), type); };
      for_lanes(lanes, [&](int i) {
        int found = type.is_float() ? order(real(warp[a][i]), real(warp[b][i]))
                                    : order(whole(type, warp[a][i]), whole(type, warp[b][i]));
        warp[results[part]][i] = join(found & accepted, (warp[other][i] & 1) != negated);
      });
    }
  };
}

Step convert(Instruction& in) {
  Type to = in.take_type(), from = in.take_type();
  if (!to.is_float() && !from.is_float())
    return each_thread<1>(in, [=](u64 a) { return to.extend(from.extend(a)); });
  std::string integral = in.take_any({"rni", "rzi", "rmi", "rpi"});
  double (*round)(double) = +[](double x) { return x; };
  if (integral == "rni") round = nearbyint;
  if (integral == "rzi") round = trunc;
  if (integral == "rmi") round = floor;
  if (integral == "rpi") round = ceil;
  Rounding rounding(in);
  auto one = [=](u64 a) -> u64 {
    if (!from.is_float())
      return to.bits == 32 ? bits_as<u32>(float(whole(from, a))) : to.from_real(whole(from, a));
    double value = round(rounding.flushed(from.to_real(a), from));
    if (to.is_float()) return rounding.result(value, to);
    if (std::isnan(value)) return to.bits == 64 || from.bits == 64 ? 1ull << (to.bits - 1) : 0;
    i128 end = i128(1) << (to.bits - (to.kind == Type::SIGNED));
    i128 least = to.kind == Type::SIGNED ? -end : 0;
    return std::clamp(i128(std::clamp(value, -0x1p65, 0x1p65)), least, end - 1);
  };
  if (to.parts == 1) return rounding.around(each_thread<1>(in, one));
  return rounding.around(each_thread<2>(in, [=](u64 a, u64 b) { return one(a) << 16 | one(b); }));
}

// Also packs `{a, b}` into one register, or unpacks it.
Step move(Instruction& in) {
  Type type = in.take_type();
  std::vector<int> to = in.operands.at(0).registers, from = in.operands.at(1).registers;
  if (to.size() == 1 && from.size() == 1) return each_thread<1>(in, [](u64 a) { return a; });
  int each = type.bits / std::max(to.size(), from.size());
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u64 packed = 0, mask = from.size() > 1 ? low_bits(each) : ~0ull;
      for (size_t i = 0; i < from.size(); i++) packed |= (warp[from[i]][lane] & mask) << i * each;
      for (size_t i = 0; i < to.size(); i++) warp[to[i]][lane] = packed >> i * each;
    });
  };
}

}  // namespace

Step decode_arithmetic(Instruction& in) {
  if (in.opcode == "trap") return [](Warp&, Lanes) { throw Fault("a trap"); };
  if (in.opcode == "mov") return move(in);
  if (in.opcode == "cvt") return convert(in);
  if (in.opcode == "setp") return set_predicate(in);
  Type type = in.take_type();
  if (in.opcode == "selp") return each_thread<3>(in, [](u64 a, u64 b, u64 p) { return p & 1 ? a : b; });
  return type.is_float() ? float_operation(in, type) : integer_operation(in, type);
}
