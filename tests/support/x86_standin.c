// Runs AMX and vdpbf16ps on a processor that lacks them, from the handler of SIGILL.
//
// It is preloaded into IREE's runner, so the code under test is the real machine code. It follows
// Intel's Software Developer's Manual, and exits wherever the hardware would fault.
#define _GNU_SOURCE
#include <cpuid.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <math.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

typedef struct {
  uint8_t palette, first_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} Configuration;

typedef union {
  float floats[16];
  int32_t integers[16];
  uint16_t halves[32];
  uint8_t bytes[64];
} Row;

static __thread Configuration configuration;
static __thread Row tiles[8][16];
static int is_permitted;
static unsigned state_offsets[8];  // In the XSAVE area, by component.

static void require(int holds, const char *fault) {
  if (!holds) fprintf(stderr, "x86 stand-in: %s\n", fault), _exit(1);
}

// An instruction's ModRM operands. For memory, `index` is already scaled.
typedef struct {
  int reg, rm, is_memory;
  int64_t base, index;
  const uint8_t *end;
} Operands;

static int64_t general(const greg_t *saved, int number) {
  static const int first_eight[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
  return saved[number < 8 ? first_eight[number] : REG_R8 + number - 8];
}

// VEX and EVEX both keep R, X and B inverted in the top of their second byte.
static Operands decode(const uint8_t *at, int extensions, const greg_t *saved, int scale) {
  int r = !(extensions & 128) * 8, x = !(extensions & 64) * 8, b = !(extensions & 32) * 8;
  int mode = *at >> 6, base = *at & 7, has_sib = mode != 3 && base == 4;
  Operands found = {.reg = r + (*at >> 3 & 7), .rm = b + base, .is_memory = mode != 3};
  if (has_sib) {
    int index = x + (*++at >> 3 & 7);
    found.index = index == 4 ? 0 : general(saved, index) * (1 << (*at >> 6));
    base = *at & 7;
  }
  at++;
  int has_base = mode != 0 || base != 5;
  int32_t displacement = 0;
  if (mode == 1) displacement = (int8_t)*at++ * scale;
  if (mode == 2 || !has_base) memcpy(&displacement, at, 4), at += 4;
  found.base = displacement + (has_base ? general(saved, b + base) : has_sib ? 0 : (int64_t)at);
  found.end = at;
  return found;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float add_product(float total, uint16_t left, uint16_t right) {
  Row wide = {.integers = {(uint32_t)left << 16, (uint32_t)right << 16}};
  return flushed(fmaf(flushed(wide.floats[0]), flushed(wide.floats[1]), flushed(total)));
}

static Row *tile(int number) {
  require(is_permitted, "a tile was used before the process asked Linux for AMX");
  require(number < 8 && configuration.palette == 1 && configuration.rows[number], "a tile is not configured");
  return tiles[number];
}

static void multiply_tiles(int sums, int left, int right, int is_bf16) {
  const Configuration *c = &configuration;
  require(sums != left && sums != right && left != right, "a product names one tile twice");
  require(c->rows[sums] == c->rows[left] && c->bytes[sums] == c->bytes[right] &&
          c->bytes[left] == 4 * c->rows[right], "the tiles of a product do not fit");
  Row *total = tile(sums), *a = tile(left), *b = tile(right);
  int each = is_bf16 ? 2 : 4;
  for (int m = 0; m < c->rows[sums]; m++)
    for (int k = 0; k < c->rows[right] * each; k++)
      for (int n = 0; n < c->bytes[sums] / 4; n++) {
        int at = n * each + k % each;
        if (is_bf16) total[m].floats[n] = add_product(total[m].floats[n], a[m].halves[k], b[k / 2].halves[at]);
        else total[m].integers[n] += a[m].bytes[k] * (int8_t)b[k / 4].bytes[at];
      }
}

static const uint8_t *run_amx(const uint8_t *code, const greg_t *saved) {
  Operands o = decode(code + 4, code[1], saved, 1);
  int opcode = code[3], prefix = code[2] & 3;
  if (opcode == 0x49 && prefix == NO_PREFIX) {  // ldtilecfg, or tilerelease.
    configuration = o.is_memory ? *(Configuration *)(o.base + o.index) : (Configuration){0};
    memset(tiles, 0, sizeof tiles);
    for (int i = 0; i < 16; i++) {
      int rows = configuration.rows[i], bytes = configuration.bytes[i];
      require(rows <= 16 * (i < 8) && bytes <= 64 && !rows == !bytes && !configuration.reserved[i % 14],
              "the tile configuration is invalid");
    }
  } else if (opcode == 0x49 && prefix == PREFIX_F2) {
    memset(tile(o.reg), 0, sizeof tiles[0]);
  } else if (opcode == 0x4b && (prefix == PREFIX_F2 || prefix == PREFIX_F3)) {
    Row *rows = tile(o.reg);
    for (int i = 0; i < configuration.rows[o.reg]; i++) {
      void *memory = (void *)(o.base + i * o.index), *own = rows + i;
      memcpy(prefix == PREFIX_F2 ? own : memory, prefix == PREFIX_F2 ? memory : own, configuration.bytes[o.reg]);
    }
  } else {
    int is_bf16 = opcode == 0x5c && prefix == PREFIX_F3;
    require(is_bf16 || (opcode == 0x5e && prefix == PREFIX_66), "an unknown VEX instruction");
    multiply_tiles(o.reg, o.rm, ~code[2] >> 3 & 15, is_bf16);
  }
  return o.end;
}

// Returns where the signal frame keeps 16 bytes of a zmm register.
static uint8_t *quarter(uint8_t *state, int number, int part) {
  static const int sizes[] = {[1] = 256, [2] = 256, [6] = 512, [7] = 1024};
  int component = number >= 16 ? 7 : part >= 2 ? 6 : part + 1;
  uint8_t *start = state + state_offsets[component], *in_use = state + 512;
  if (!(*in_use >> component & 1)) memset(start, 0, sizes[component]), *in_use |= 1 << component;
  return start + number % 16 * sizes[component] / 16 + 16 * (component == 7 ? part : component == 6 ? part - 2 : 0);
}

static Row zmm(uint8_t *state, int number) {
  Row row;
  for (int part = 0; part < 4; part++) memcpy(row.bytes + 16 * part, quarter(state, number, part), 16);
  return row;
}

static const uint8_t *run_vdpbf16ps(const uint8_t *code, const greg_t *saved, uint8_t *state) {
  int is_known = (code[1] & 7) == 2 && (code[2] & 3) == PREFIX_F3 && code[4] == 0x52;
  require(is_known && (code[3] & 0xe7) == 0x40, "an EVEX instruction other than a plain vdpbf16ps");
  int broadcasts = code[3] & 16;
  Operands o = decode(code + 5, code[1], saved, broadcasts ? 4 : 64);
  int target = o.reg + !(code[1] & 16) * 16;
  Row total = zmm(state, target), left = zmm(state, (~code[2] >> 3 & 15) + !(code[3] & 8) * 16);
  Row right = zmm(state, o.rm + !(code[1] & 64) * 16);
  for (int i = 0; i < 16 && o.is_memory; i++)
    memcpy(right.integers + i, (int32_t *)(o.base + o.index) + (broadcasts ? 0 : i), 4);
  for (int i = 31; i >= 0; i--) total.floats[i / 2] = add_product(total.floats[i / 2], left.halves[i], right.halves[i]);
  for (int part = 0; part < 4; part++) memcpy(quarter(state, target, part), total.bytes + 16 * part, 16);
  return o.end;
}

static void handle(int signal, siginfo_t *info, void *context) {
  mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
  greg_t *saved = machine->gregs;
  const uint8_t *code = (const uint8_t *)saved[REG_RIP];
  if (signal == SIGSYS) {
    is_permitted |= saved[REG_RSI] == TILE_DATA;
    saved[REG_RAX] = 0;
  } else if (code[0] == 0x62) {
    saved[REG_RIP] = (greg_t)run_vdpbf16ps(code, saved, (uint8_t *)machine->fpregs);
  } else {
    require(code[0] == 0xc4 && (code[1] & 31) == 2, "an unknown instruction");
    saved[REG_RIP] = (greg_t)run_amx(code, saved);
  }
}

// Turns the request for AMX into a SIGSYS, so that it can be seen to come first.
static int watches_requests(void) {
  struct sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_arch_prctl, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, REQUEST_PERMISSION, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
  return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

__attribute__((constructor)) static void install(void) {
  unsigned unused, features = 0;
  for (int i = 2; i < 8; i++) __get_cpuid_count(13, i, &unused, state_offsets + i, &unused, &unused);
  state_offsets[1] = 160;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  if (features >> 24 & 1) return;  // This processor has AMX, and so both.
  struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
  sigaction(SIGSYS, &action, NULL);
  is_permitted = !watches_requests();
}
