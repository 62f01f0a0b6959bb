// RUN: kiln opt %s --pass raise,store-tables | filecheck %s

// CHECK: func.func @sliced(
// CHECK: kiln.slice
// CHECK: label = "copy"
// CHECK: kiln.lookup
func.func @sliced(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,2],f32> {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %s = torch.aten.slice.Tensor %x, %int1, %int0, %int2, %int1 : !torch.vtensor<[4,8],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[4,2],f32>
  %axes = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.flip %s, %axes : !torch.vtensor<[4,2],f32>, !torch.list<int> -> !torch.vtensor<[4,2],f32>
  return %y : !torch.vtensor<[4,2],f32>
}

// -----

// CHECK: func.func @whole(
// CHECK-NOT: label = "copy"
// CHECK: return
func.func @whole(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32> {
  %int0 = torch.constant.int 0
  %axes = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.flip %x, %axes : !torch.vtensor<[4,8],f32>, !torch.list<int> -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// CHECK: func.func @sum_of_positions(
// CHECK: stored = true
// CHECK: kiln.read
// CHECK: kiln.reduce
func.func @sum_of_positions() -> !torch.vtensor<[3,1],si64> {
  %y = "kiln.map"() ({
    %i = "kiln.index"() {axis = -1 : i64} : () -> i64
    %s = "kiln.reduce"(%i) {kind = "sum"} : (i64) -> i64
    "kiln.yield"(%s) : (i64) -> ()
  }) {axes = array<i64: 1>, label = "sum", resultSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>, shape = "3; 5", stored = false} : () -> !torch.vtensor<[3,1],si64>
  return %y : !torch.vtensor<[3,1],si64>
}
