// PTX text to decoded kernels. Whatever is not understood in full is a fault.
#include <algorithm>
#include <set>

#include "ptx.h"

const Type* Type::named(const std::string& name) {
  static const std::map<std::string, Type> types = [] {
    std::map<std::string, Type> all = {
        {"pred", {PREDICATE, 1}}, {"f16", {FLOAT, 16}},   {"f16x2", {FLOAT, 16, 2}},
        {"f32", {FLOAT, 32}},     {"bf16", {BFLOAT, 16}}, {"bf16x2", {BFLOAT, 16, 2}},
        {"f64", {FLOAT, 64}},     {"s16x2", {SIGNED, 16, 2}}, {"u16x2", {UNSIGNED, 16, 2}}};
    for (int bits : {8, 16, 32, 64}) {
      all["b" + std::to_string(bits)] = {BITS, bits};
      all["u" + std::to_string(bits)] = {UNSIGNED, bits};
      all["s" + std::to_string(bits)] = {SIGNED, bits};
    }
    return all;
  }();
  auto found = types.find(name);
  return found == types.end() ? nullptr : &found->second;
}

bool Instruction::take(const std::string& modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

std::string Instruction::take_any(std::initializer_list<const char*> choices) {
  for (const char* choice : choices)
    if (take(choice)) return choice;
  return "";
}

Type Instruction::take_type() {
  for (std::string modifier : modifiers)
    if (const Type* type = Type::named(modifier)) return take(modifier), *type;
  throw Fault("no known type");
}

int Instruction::reg(size_t operand) const {
  if (operand >= operands.size() || operands[operand].registers.size() != 1)
    throw Fault("operand " + std::to_string(operand) + " is not one value");
  return operands[operand].registers[0];
}

namespace {

std::vector<std::string> tokens_of(const std::string& text) {
  auto in_word = [](char c) { return std::isalnum(u8(c)) || (c && std::strchr("_$%.", c)); };
  auto past = [&](const char* mark, size_t from) {
    size_t found = text.find(mark, from);
    return found == text.npos ? text.size() : found + std::strlen(mark);
  };
  std::vector<std::string> tokens;
  for (size_t at = 0, end; at < text.size(); at = end) {
    end = at + 1;
    if (std::isspace(u8(text[at]))) continue;
    if (!text.compare(at, 2, "//") || !text.compare(at, 2, "/*")) {
      end = past(text[at + 1] == '/' ? "\n" : "*/", at + 2);
      continue;
    }
    if (text[at] == '"') end = past("\"", end);
    while (in_word(text[at]) && (in_word(text[end]) || !text.compare(end, 2, "::")))
      end += text[end] == ':' ? 2 : 1;
    tokens.push_back(text.substr(at, end - at));
  }
  return tokens;
}

void decode(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "bra") {
    instruction.take("uni");
    instruction.flow = Instruction::BRANCH;
  } else if (opcode == "ret" || opcode == "exit") {
    instruction.flow = Instruction::EXIT;
  } else if (instruction.text == "bar.sync 0" || instruction.text == "barrier.sync.aligned 0") {
    instruction.modifiers.clear();
    instruction.flow = Instruction::BARRIER;
  } else {
    for (auto family :
         {decode_pipeline, decode_transfer, decode_collective, decode_warpgroup, decode_arithmetic})
      if (!instruction.step) instruction.step = family(instruction);
    if (!instruction.step) throw Fault("no such opcode");
  }
  if (!instruction.modifiers.empty()) throw Fault("no such modifier: " + instruction.modifiers[0]);
}

class Parser {
 public:
  Parser(const std::string& text, const Placer& place) : tokens(tokens_of(text)), place(place) {}

  Module module() {
    Module result;
    while (at < tokens.size()) {
      std::string word = next();
      if (word == ".version" || word == ".address_size") next();
      else if (word == ".target")
        result.architecture = std::stoi(tokens.at(at).substr(3)),
        result.is_for_one_architecture = next().back() == 'a';
      else if (word == ".visible" || word == ".extern" || word == ".weak") continue;
      else if (word == ".shared") module_shared.push_back(variable());
      else if (word == ".global" || word == ".const") global_variable();
      else if (word == ".entry") entry(result.kernels[tokens.at(at)]);
      else throw Fault("unknown directive " + word);
    }
    return result;
  }

 private:
  struct Variable {
    std::string name;
    int element_bytes = 0, bytes = 0, alignment = 1;  // Dynamic shared memory has no bytes.
  };

  std::vector<std::string> tokens;
  size_t at = 0;
  const Placer& place;
  std::vector<Variable> module_shared, shared;
  std::map<std::string, u64> globals, addresses;
  Kernel* kernel = nullptr;
  std::map<std::string, int> registers, labels;
  std::set<std::string> declared;  // Names, and the prefixes of numbered ones.
  std::map<u64, int> immediates;

  std::string next() {
    if (at == tokens.size()) throw Fault("the PTX ends early");
    return tokens[at++];
  }
  bool accept(const char* token) { return at < tokens.size() && tokens[at] == token && ++at; }
  void expect(const char* token) {
    if (next() != token) throw Fault("expected " + std::string(token) + " at " + tokens[at - 1]);
  }

  u64 number() {
    if (accept("-")) return -number();
    std::string word = next();
    bool is_float = word.size() > 2 && word[0] == '0' && std::strchr("fFdD", word[1]);
    size_t used = 0;
    if (word.back() == 'U') word.pop_back();
    if (is_float) word = "0x" + word.substr(2);
    u64 value = std::isdigit(u8(word[0])) ? std::stoull(word, &used, 0) : 0;
    if (used != word.size()) throw Fault("not a number: " + word);
    return value;
  }

  Variable variable() {
    Variable result;
    bool points = false;
    for (result.name = next(); result.name[0] == '.'; result.name = next()) {
      if (const Type* type = Type::named(result.name.substr(1)))
        result.element_bytes = result.bytes = type->bytes();
      points |= result.name == ".ptr";
      if (result.name == ".align")
        if (int alignment = number(); !points) result.alignment = alignment;
    }
    result.alignment = std::max(result.alignment, result.element_bytes);
    if (accept("[")) {
      result.bytes *= tokens.at(at) == "]" ? 0 : number();
      expect("]");
    }
    accept(";");
    return result;
  }

  void global_variable() {
    Variable found = variable();
    std::vector<u8> content;
    if (accept("=")) {
      accept("{");
      do {
        u64 value = number();
        content.insert(content.end(), (u8*)&value, (u8*)&value + found.element_bytes);
      } while (accept(","));
      accept("}");
      expect(";");
    }
    content.resize(found.bytes);
    globals[found.name] = place(content);
  }

  int allot(const Variable& variable, int& end) {
    int start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
    end = start + variable.bytes;
    return addresses[variable.name] = start;
  }

  void entry(Kernel& result) {
    kernel = &result, result.name = next();
    addresses = globals, shared = module_shared;
    registers = {{"%laneid", LANEID}, {"_", SINK}};
    labels.clear(), declared.clear(), immediates.clear();
    int special = TID;
    for (std::string name : {"%tid", "%ntid", "%ctaid", "%nctaid"})
      for (const char* axis : {".x", ".y", ".z"}) registers[name + axis] = special++;
    expect("(");
    while (accept(".param")) {
      Variable found = variable();
      result.parameters.push_back({allot(found, result.parameter_bytes), found.bytes});
      accept(",");
    }
    expect(")");
    while (!accept("{")) {
      std::string directive = next();
      int product = number();
      while (accept(",")) product *= number();
      if (directive == ".maxntid" || directive == ".reqntid") result.most_threads = product;
      else if (directive != ".minnctapersm") throw Fault("unknown directive " + directive);
    }
    body();
    link();
  }

  // A piece of inline assembly may use the same label as another, within its own braces.
  void resolve_labels(size_t first) {
    for (size_t i = first; i < kernel->code.size(); i++) {
      Instruction& branch = kernel->code[i];
      if (branch.flow != Instruction::BRANCH || branch.target >= 0) continue;
      auto found = labels.find(branch.operands.at(0).label);
      if (found != labels.end() && found->second >= int(first)) branch.target = found->second;
    }
  }

  void body() {
    for (std::vector<size_t> scopes = {0}; !scopes.empty();) {
      if (accept("{")) scopes.push_back(kernel->code.size());
      else if (accept("}")) resolve_labels(scopes.back()), scopes.pop_back();
      else if (accept(".pragma")) next(), expect(";");
      else if (accept(".local")) allot(variable(), kernel->local_bytes);
      else if (accept(".shared")) shared.push_back(variable());
      else if (!tokens.at(at).compare(0, 4, ".reg"))
        while (!accept(";")) declared.insert(next());
      else if (tokens.at(at + 1) == ":") labels[next()] = kernel->code.size(), next();
      else kernel->code.push_back(instruction());
    }
  }

  void link() {
    for (bool dynamic : {false, true})
      for (const Variable& found : shared)
        if (!found.bytes == dynamic) allot(found, kernel->static_shared_bytes);
    for (auto& [name, index] : registers) {
      std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
      if (addresses.count(name)) kernel->constants[index] = addresses[name];
      else if (index >= SPECIALS && !declared.count(name) && !declared.count(prefix))
        throw Fault("unknown name " + name);
    }
    kernel->code.push_back({Instruction::EXIT, "ret", "ret"});
    for (Instruction& instruction : kernel->code)
      if (instruction.flow == Instruction::BRANCH && instruction.target < 0)
        throw Fault("unknown label in `" + instruction.text + "`");
    analyse_flow(*kernel);
  }

  int value() {
    if (tokens.at(at) == "-" || std::isdigit(u8(tokens[at][0]))) {
      auto [found, fresh] = immediates.try_emplace(number(), kernel->registers);
      if (fresh) kernel->constants[kernel->registers++] = found->first;
      return found->second;
    }
    auto [found, fresh] = registers.try_emplace(next(), kernel->registers);
    kernel->registers += fresh;
    return found->second;
  }

  Operand operand() {
    Operand result;
    result.negated = accept("!");
    bool is_address = accept("["), is_vector = accept("{");
    do result.registers.push_back(value());
    while (accept(is_vector ? "," : "|"));
    if (is_address && accept("+")) result.offset = number();
    if (is_address && accept(",")) {  // A tensor map, and then coordinates.
      std::vector<int> coordinates = operand().registers;
      result.registers.insert(result.registers.end(), coordinates.begin(), coordinates.end());
    }
    if (is_address || is_vector) expect(is_address ? "]" : "}");
    return result;
  }

  Instruction instruction() {
    Instruction result;
    if (accept("@")) result.guard_negated = accept("!"), result.guard = value();
    std::string name = result.text = next();
    for (size_t i = at; tokens.at(i) != ";"; i++)
      result.text += (i == at || tokens[i - 1] == "," ? " " : "") + tokens[i];
    for (size_t dot; (dot = name.rfind('.')) != name.npos; name.resize(dot))
      result.modifiers.insert(result.modifiers.begin(), name.substr(dot + 1));
    result.opcode = name;
    try {
      while (!accept(";")) {
        result.operands.push_back(name == "bra" ? Operand{{}, 0, false, next()} : operand());
        accept(",");
      }
      decode(result);
    } catch (const std::exception& fault) {
      throw Fault("unknown instruction `" + result.text + "`: " + fault.what());
    }
    return result;
  }
};

}  // namespace

Module parse_module(const std::string& text, const Placer& place) {
  return Parser(text, place).module();
}
