// RUN: kiln opt %s | kiln opt - | filecheck %s

// CHECK: func.func @dynamic_norm(
// CHECK: "kiln.map"
// CHECK: "kiln.reduce"
// CHECK-SAME: kind = "sum"
// CHECK: kiln.shapes = ["s0; 4"]
func.func @dynamic_norm(%x: !torch.vtensor<[?,4],f32>) -> !torch.vtensor<[?,4],f32> attributes {kiln.shapes = ["s0; 4"]} {
  %y = "kiln.map"() ({
    %value = "kiln.read"(%x) : (!torch.vtensor<[?,4],f32>) -> f32
    %total = "kiln.reduce"(%value) {kind = "sum"} : (f32) -> f32
    %share = arith.divf %value, %total : f32
    "kiln.yield"(%share) : (f32) -> ()
  }) {axes = array<i64: 1>, kiln.shapes = ["s0; 4"], label = "norm", resultSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>, shape = "s0; 4", stored = false} : () -> !torch.vtensor<[?,4],f32>
  return %y : !torch.vtensor<[?,4],f32>
}

// -----

// CHECK: func.func @insert(
// CHECK: "kiln.blank"
// CHECK: "kiln.insert"
// CHECK-SAME: start = "4"
// CHECK: return
func.func @insert(%x: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[2,8],f32>) {
  %blank = "kiln.blank"() : () -> !torch.vtensor<[2,8],f32>
  %y = "kiln.insert"(%blank, %x) {axis = 1, start = "4"} : (!torch.vtensor<[2,8],f32>, !torch.vtensor<[2,4],f32>) -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}
