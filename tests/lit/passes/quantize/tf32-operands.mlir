// RUN: kiln opt %s --verify-each --pass raise,tf32-operands | filecheck %s

// CHECK: func.func @deep(
// CHECK: arith.andi
// CHECK: arith.andi
// CHECK: "kiln.matmul"
func.func @deep(%x: !torch.vtensor<[3,16],f32>, %w: !torch.vtensor<[16,5],f32>) -> !torch.vtensor<[3,5],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,16],f32>, !torch.vtensor<[16,5],f32> -> !torch.vtensor<[3,5],f32>
  return %y : !torch.vtensor<[3,5],f32>
}

// -----

// CHECK: func.func @shallow(
// CHECK-NEXT: "kiln.matmul"(%arg0, %arg1)
func.func @shallow(%x: !torch.vtensor<[3,4],f32>, %w: !torch.vtensor<[4,5],f32>) -> !torch.vtensor<[3,5],f32> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[3,4],f32>, !torch.vtensor<[4,5],f32> -> !torch.vtensor<[3,5],f32>
  return %y : !torch.vtensor<[3,5],f32>
}
