// RUN: kiln opt %s --pass raise,fuse-elementwise,fuse-reductions,prune | filecheck %s

// CHECK: func.func @diamond(
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: return
func.func @diamond(%x: !torch.vtensor<[4,8],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %a = "torch.aten.sin"(%x) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  %b = "torch.aten.cos"(%a) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  %c = "torch.aten.exp"(%a) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  %y = "torch.aten.mul.Tensor"(%b, %c) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// CHECK: func.func @scaled_masked_softmax(
// CHECK: kiln.map
// CHECK: label = "softmax"
// CHECK-NOT: kiln.map
// CHECK: return
func.func @scaled_masked_softmax(%x: !torch.vtensor<[4,8],f32>, %mask: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %float0_5 = torch.constant.float 5.000000e-01
  %a = "torch.aten.mul.Scalar"(%x, %float0_5) : (!torch.vtensor<[4,8],f32>, !torch.float) -> !torch.vtensor<[4,8],f32>
  %int1 = torch.constant.int 1
  %b = "torch.aten.add.Tensor"(%a, %mask, %int1) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[8],f32>, !torch.int) -> !torch.vtensor<[4,8],f32>
  %intminus1 = torch.constant.int -1
  %false = torch.constant.bool false
  %y = "torch.aten._softmax"(%b, %intminus1, %false) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// CHECK: func.func @different_axes_stay(
// CHECK: label = "softmax"
// CHECK: label = "softmax"
// CHECK: return
func.func @different_axes_stay(%x: !torch.vtensor<[4,8],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %int0 = torch.constant.int 0
  %false = torch.constant.bool false
  %a = "torch.aten._softmax"(%x, %int0, %false) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[4,8],f32>
  %int1 = torch.constant.int 1
  %y = "torch.aten._softmax"(%a, %int1, %false) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// Fusing would repeat the cosine for every row.
// CHECK: func.func @costly_broadcast_stays(
// CHECK: math.cos
// CHECK: kiln.map
// CHECK: return
func.func @costly_broadcast_stays(%x: !torch.vtensor<[4,8],f32>, %angle: !torch.vtensor<[8],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %a = "torch.aten.cos"(%angle) : (!torch.vtensor<[8],f32>) -> !torch.vtensor<[8],f32>
  %y = "torch.aten.mul.Tensor"(%x, %a) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}
