// RUN: kiln opt %s --verify-each --pass raise,scan-in-blocks | filecheck %s

// CHECK: func.func @a_short_scan(
// CHECK: shape = "1; 1; 8; 8; 1"
// CHECK-NOT: kiln.map
// CHECK: return
func.func @a_short_scan(%x: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[8],f32>) {
  %int0 = torch.constant.int 0
  %none = torch.constant.none
  %y = "torch.aten.cumsum"(%x, %int0, %none) : (!torch.vtensor<[8],f32>, !torch.int, !torch.none) -> !torch.vtensor<[8],f32>
  return %y : !torch.vtensor<[8],f32>
}

// -----

// CHECK: func.func @a_long_scan(
// CHECK: shape = "1; 1; 50; 50; 1"
// CHECK: shape = "1; 50; 16; 16; 1"
// CHECK: return
func.func @a_long_scan(%x: !torch.vtensor<[800],f32>) -> (!torch.vtensor<[800],f32>) {
  %int0 = torch.constant.int 0
  %none = torch.constant.none
  %y = "torch.aten.cumsum"(%x, %int0, %none) : (!torch.vtensor<[800],f32>, !torch.int, !torch.none) -> !torch.vtensor<[800],f32>
  return %y : !torch.vtensor<[800],f32>
}

// -----

// CHECK: func.func @no_scan(
// CHECK-NOT: kiln.reduce
// CHECK: return
func.func @no_scan(%x: !torch.vtensor<[900],f32>) -> !torch.vtensor<[900],f32> {
  %y = torch.aten.exp %x : !torch.vtensor<[900],f32> -> !torch.vtensor<[900],f32>
  return %y : !torch.vtensor<[900],f32>
}
