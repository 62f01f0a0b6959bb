// RUN: kiln opt %s --verify-each --pass nms-in-rounds | filecheck %s

// CHECK: func.func @boxes(
// CHECK: kiln.define
// CHECK: scf.while
// CHECK: arith.divf
// CHECK-NOT: kiln.nms
// CHECK: return
func.func @boxes(%x: !torch.vtensor<[9,4],f32>, %s: !torch.vtensor<[9],si64>) -> !torch.vtensor<[9],i1> {
  %y = "kiln.nms"(%x, %s) {threshold = 0.5 : f64} : (!torch.vtensor<[9,4],f32>, !torch.vtensor<[9],si64>) -> !torch.vtensor<[9],i1>
  return %y : !torch.vtensor<[9],i1>
}
