// RUN: kiln opt %s --pass raise,fold,fuse,lower-gpu | filecheck %s

// CHECK: gpu.shuffle
// CHECK: gpu.barrier
// CHECK: func.func @columns(
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @columns(%x: !torch.vtensor<[64,256],f32>) -> !torch.vtensor<[64,256],f32> {
  %axis = torch.constant.int 0
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %axis, %false : !torch.vtensor<[64,256],f32>, !torch.int, !torch.bool -> !torch.vtensor<[64,256],f32>
  return %y : !torch.vtensor<[64,256],f32>
}

// -----

// A matmul's panels hold vectors.

// CHECK: memref<{{.*}}vector<4xf32>, #gpu.address_space<workgroup>>
// CHECK: math.fma
// CHECK: func.func @product(
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @product(%x: !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[64,64],f32> {
  %y = torch.aten.mm %x, %x : !torch.vtensor<[64,64],f32>, !torch.vtensor<[64,64],f32> -> !torch.vtensor<[64,64],f32>
  return %y : !torch.vtensor<[64,64],f32>
}
