// RUN: kiln opt %s --pass raise,fuse-elementwise,fuse-epilogues --remarks | filecheck %s

// CHECK: func.func @any_elementwise_chain(
// CHECK: kiln.matmul
// CHECK: kiln.accumulator
// CHECK: math.tanh
// CHECK: arith.addf
// CHECK: arith.truncf
// CHECK-NOT: kiln.map
// CHECK: return
func.func @any_elementwise_chain(%x: !torch.vtensor<[4,8],f32>, %w: !torch.vtensor<[8,8],f32>) -> (!torch.vtensor<[4,8],f16>) {
  %p = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[8,8],f32>) -> !torch.vtensor<[4,8],f32>
  %t = "torch.aten.tanh"(%p) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  %int1 = torch.constant.int 1
  %s = "torch.aten.add.Tensor"(%t, %x, %int1) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>, !torch.int) -> !torch.vtensor<[4,8],f32>
  %int5 = torch.constant.int 5
  %none = torch.constant.none
  %false = torch.constant.bool false
  %y = "torch.aten._to_copy"(%s, %int5, %none, %none, %none, %false, %none) : (!torch.vtensor<[4,8],f32>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none) -> !torch.vtensor<[4,8],f16>
  return %y : !torch.vtensor<[4,8],f16>
}

// -----

// CHECK: the tensor that it reads has a second reader
// CHECK: func.func @second_reader(
// CHECK: kiln.matmul
// CHECK: kiln.map
// CHECK: return
func.func @second_reader(%x: !torch.vtensor<[4,8],f32>, %w: !torch.vtensor<[8,8],f32>) -> (!torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>) {
  %p = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[8,8],f32>) -> !torch.vtensor<[4,8],f32>
  %y = "torch.aten.relu"(%p) : (!torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %p, %y : !torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32>
}

// -----

// CHECK: func.func @broadcast_stays(
// CHECK: kiln.matmul
// CHECK: kiln.map
// CHECK: return
func.func @broadcast_stays(%x: !torch.vtensor<[4,8],f32>, %w: !torch.vtensor<[8,1],f32>) -> (!torch.vtensor<[4,8],f32>) {
  %p = "torch.aten.mm"(%x, %w) : (!torch.vtensor<[4,8],f32>, !torch.vtensor<[8,1],f32>) -> !torch.vtensor<[4,1],f32>
  %y = "torch.aten.mul.Tensor"(%p, %x) : (!torch.vtensor<[4,1],f32>, !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32>
  return %y : !torch.vtensor<[4,8],f32>
}
