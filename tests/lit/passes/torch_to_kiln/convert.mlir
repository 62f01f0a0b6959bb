// RUN: kiln opt %s --pass raise --remarks | filecheck %s

// 16-bit floats compute in f32.
// CHECK: func.func @elementwise(
// CHECK: arith.extf
// CHECK: math.exp
// CHECK: arith.truncf
// CHECK: return
func.func @elementwise(%x: !torch.vtensor<[4],f16>) -> (!torch.vtensor<[4],f16>) {
  %y = "torch.aten.exp"(%x) : (!torch.vtensor<[4],f16>) -> !torch.vtensor<[4],f16>
  return %y : !torch.vtensor<[4],f16>
}

// -----

// A zero divisor fails the call, and must not trap first.
// CHECK: func.func @integer_division(
// CHECK: kiln.check
// CHECK-SAME: integer division by zero
// CHECK: arith.select
// CHECK: arith.floordivsi
// CHECK: return
func.func @integer_division(%x: !torch.vtensor<[4],si64>, %d: !torch.vtensor<[4],si64>) -> (!torch.vtensor<[4],si64>) {
  %floor = torch.constant.str "floor"
  %y = "torch.aten.div.Tensor_mode"(%x, %d, %floor) : (!torch.vtensor<[4],si64>, !torch.vtensor<[4],si64>, !torch.str) -> !torch.vtensor<[4],si64>
  return %y : !torch.vtensor<[4],si64>
}

// -----

// CHECK: func.func @creation(
// CHECK: kiln.index
// CHECK: arith.muli
// CHECK: return
func.func @creation() -> (!torch.vtensor<[3],si64>) {
  %int1 = torch.constant.int 1
  %int7 = torch.constant.int 7
  %int2 = torch.constant.int 2
  %none = torch.constant.none
  %y = "torch.aten.arange.start_step"(%int1, %int7, %int2, %none, %none, %none, %none) : (!torch.int, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none) -> !torch.vtensor<[3],si64>
  return %y : !torch.vtensor<[3],si64>
}

// -----

// CHECK: func.func @views(
// CHECK: kiln.slice
// CHECK-SAME: start = "6"
// CHECK: return
func.func @views(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,2],f32>) {
  %int1 = torch.constant.int 1
  %intminus2 = torch.constant.int -2
  %int100 = torch.constant.int 100
  %y = "torch.aten.slice.Tensor"(%x, %int1, %intminus2, %int100, %int1) : (!torch.vtensor<[2,8],f32>, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[2,2],f32>
  return %y : !torch.vtensor<[2,2],f32>
}

// -----

// CHECK: func.func @gathers(
// CHECK: kiln.check
// CHECK-SAME: it must be from 0 to 9
// CHECK: kiln.lookup
// CHECK: return
func.func @gathers(%t: !torch.vtensor<[10,4],f32>, %i: !torch.vtensor<[3],si64>) -> (!torch.vtensor<[3,4],f32>) {
  %intminus1 = torch.constant.int -1
  %false = torch.constant.bool false
  %y = "torch.aten.embedding"(%t, %i, %intminus1, %false, %false) : (!torch.vtensor<[10,4],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[3,4],f32>
  return %y : !torch.vtensor<[3,4],f32>
}

// -----

// Whole rows are written at once.
// CHECK: func.func @scatters(
// CHECK: kiln.check
// CHECK: kiln.scatter
// CHECK-SAME: !torch.vtensor<[3,4],f32>
// CHECK: return
func.func @scatters(%t: !torch.vtensor<[10,4],f32>, %i: !torch.vtensor<[3],si64>, %u: !torch.vtensor<[3,4],f32>) -> (!torch.vtensor<[10,4],f32>) {
  %list_i = torch.prim.ListConstruct %i : (!torch.vtensor<[3],si64>) -> !torch.list<optional<vtensor>>
  %false = torch.constant.bool false
  %y = "torch.aten.index_put"(%t, %list_i, %u, %false) : (!torch.vtensor<[10,4],f32>, !torch.list<optional<vtensor>>, !torch.vtensor<[3,4],f32>, !torch.bool) -> !torch.vtensor<[10,4],f32>
  return %y : !torch.vtensor<[10,4],f32>
}

// -----

// CHECK: func.func @masked_write(
// CHECK: kiln.scan
// CHECK: kiln.require
// CHECK: kiln.scatter
// CHECK: return
func.func @masked_write(%t: !torch.vtensor<[10],f32>, %i: !torch.vtensor<[10],i1>, %u: !torch.vtensor<[3],f32>) -> (!torch.vtensor<[10],f32>) {
  %list_i = torch.prim.ListConstruct %i : (!torch.vtensor<[10],i1>) -> !torch.list<optional<vtensor>>
  %false = torch.constant.bool false
  %y = "torch.aten.index_put"(%t, %list_i, %u, %false) : (!torch.vtensor<[10],f32>, !torch.list<optional<vtensor>>, !torch.vtensor<[3],f32>, !torch.bool) -> !torch.vtensor<[10],f32>
  return %y : !torch.vtensor<[10],f32>
}

// -----

// CHECK: func.func @reductions(
// CHECK: kind = "sum"
// CHECK: axes = array<i64: 0>
// CHECK: return
func.func @reductions(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[8],f32>) {
  %int0 = torch.constant.int 0
  %list_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %none = torch.constant.none
  %y = "torch.aten.sum.dim_IntList"(%x, %list_0, %false, %none) : (!torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.bool, !torch.none) -> !torch.vtensor<[8],f32>
  return %y : !torch.vtensor<[8],f32>
}

// -----

// CHECK: func.func @orderings(
// CHECK: kiln.order
// CHECK-SAME: descending = true
// CHECK: return
func.func @orderings(%x: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[2],f32>, !torch.vtensor<[2],si64>) {
  %int2 = torch.constant.int 2
  %intminus1 = torch.constant.int -1
  %true = torch.constant.bool true
  %y, %i = "torch.aten.topk"(%x, %int2, %intminus1, %true, %true) : (!torch.vtensor<[8],f32>, !torch.int, !torch.int, !torch.bool, !torch.bool) -> (!torch.vtensor<[2],f32>, !torch.vtensor<[2],si64>)
  return %y, %i : !torch.vtensor<[2],f32>, !torch.vtensor<[2],si64>
}

// -----

// CHECK: func.func @norms(
// CHECK: label = "renorm"
// CHECK: return
func.func @norms(%x: !torch.vtensor<[2,8],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  %float1_0 = torch.constant.float 1.000000e+00
  %y = "torch.aten.renorm"(%x, %int2, %int0, %float1_0) : (!torch.vtensor<[2,8],f32>, !torch.int, !torch.int, !torch.float) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}

// -----

// CHECK: func.func @attention(
// CHECK: kiln.attention
// CHECK: causal = true
// CHECK: return
func.func @attention(%q: !torch.vtensor<[1,2,4,8],f32>) -> (!torch.vtensor<[1,2,4,8],f32>) {
  %none = torch.constant.none
  %float0_0 = torch.constant.float 0.000000e+00
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %y = "torch.aten.scaled_dot_product_attention"(%q, %q, %q, %none, %float0_0, %true, %none, %false) : (!torch.vtensor<[1,2,4,8],f32>, !torch.vtensor<[1,2,4,8],f32>, !torch.vtensor<[1,2,4,8],f32>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool) -> !torch.vtensor<[1,2,4,8],f32>
  return %y : !torch.vtensor<[1,2,4,8],f32>
}

// -----

// CHECK: it has dropout
// CHECK: func.func @dropout_stays(
// CHECK: torch.aten.scaled_dot_product_attention
// CHECK: return
func.func @dropout_stays(%q: !torch.vtensor<[1,2,4,8],f32>) -> (!torch.vtensor<[1,2,4,8],f32>) {
  %none = torch.constant.none
  %float0_5 = torch.constant.float 5.000000e-01
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %y = "torch.aten.scaled_dot_product_attention"(%q, %q, %q, %none, %float0_5, %true, %none, %false) : (!torch.vtensor<[1,2,4,8],f32>, !torch.vtensor<[1,2,4,8],f32>, !torch.vtensor<[1,2,4,8],f32>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool) -> !torch.vtensor<[1,2,4,8],f32>
  return %y : !torch.vtensor<[1,2,4,8],f32>
}

// -----

// CHECK: func.func @windows(
// CHECK: kiln.transpose
// CHECK: kiln.pool
// CHECK: arith.divf
// CHECK: kind = "sum"
// CHECK: kiln.transpose
// CHECK: return
func.func @windows(%x: !torch.vtensor<[1,2,4,4],f32>) -> (!torch.vtensor<[1,2,2,2],f32>) {
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %none = torch.constant.none
  %y = "torch.aten.avg_pool2d"(%x, %list_2_2, %list_2_2, %list_0_0, %false, %true, %none) : (!torch.vtensor<[1,2,4,4],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none) -> !torch.vtensor<[1,2,2,2],f32>
  return %y : !torch.vtensor<[1,2,2,2],f32>
}

// -----

// CHECK: func.func @unknown_stays(
// CHECK: torch.aten.linalg_det
// CHECK: return
func.func @unknown_stays(%x: !torch.vtensor<[8,8],f32>) -> (!torch.vtensor<[],f32>) {
  %y = "torch.aten.linalg_det"(%x) : (!torch.vtensor<[8,8],f32>) -> !torch.vtensor<[],f32>
  return %y : !torch.vtensor<[],f32>
}

// -----

// One check serves the tables of one length.
// CHECK: func.func @one_index_in_three_tables(
// CHECK: it must be from 0 to 9
// CHECK-NOT: it must be from 0 to 9
// CHECK: it must be from 0 to 4
// CHECK-NOT: kiln.check
// CHECK: return
func.func @one_index_in_three_tables(%t: !torch.vtensor<[10,4],f32>, %u: !torch.vtensor<[10,4],f32>, %v: !torch.vtensor<[5,4],f32>, %i: !torch.vtensor<[3],si64>) -> (!torch.vtensor<[3,4],f32>, !torch.vtensor<[3,4],f32>, !torch.vtensor<[3,4],f32>) {
  %padding = torch.constant.int -1
  %no = torch.constant.bool false
  %a = "torch.aten.embedding"(%t, %i, %padding, %no, %no) : (!torch.vtensor<[10,4],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[3,4],f32>
  %b = "torch.aten.embedding"(%u, %i, %padding, %no, %no) : (!torch.vtensor<[10,4],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[3,4],f32>
  %c = "torch.aten.embedding"(%v, %i, %padding, %no, %no) : (!torch.vtensor<[5,4],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[3,4],f32>
  return %a, %b, %c : !torch.vtensor<[3,4],f32>, !torch.vtensor<[3,4],f32>, !torch.vtensor<[3,4],f32>
}

// -----

// Only the chosen rows are widened, and the matrix not at all.
// CHECK: func.func @sixteen_bit_matrices(
// CHECK-NOT: [10,4],f32>
// CHECK: kiln.lookup
// CHECK-NOT: [10,4],f32>
// CHECK: kiln.matmul
// CHECK: [4,10],bf16>
// CHECK: return
func.func @sixteen_bit_matrices(%t: !torch.vtensor<[10,4],bf16>, %i: !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,10],f32> {
  %none = torch.constant.none
  %x = torch.operator "torch.kiln.widening_embedding"(%t, %i) : (!torch.vtensor<[10,4],bf16>, !torch.vtensor<[3],si64>) -> !torch.vtensor<[3,4],f32>
  %y = torch.operator "torch.kiln.widening_linear"(%x, %t, %none) : (!torch.vtensor<[3,4],f32>, !torch.vtensor<[10,4],bf16>, !torch.none) -> !torch.vtensor<[3,10],f32>
  return %y : !torch.vtensor<[3,10],f32>
}
