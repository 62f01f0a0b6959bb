// RUN: kiln opt %s --pass raise,fold,fuse,lower-cuda --remarks | filecheck %s

// CHECK: llvm.nvvm.cp.async.cg
// CHECK: llvm.nvvm.ldmatrix
// CHECK: llvm.nvvm.mma.m16n8k16
// CHECK: func.func @half(
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @half(%x: !torch.vtensor<[64,64],f16>, %w: !torch.vtensor<[64,64],f16>) -> !torch.vtensor<[64,64],f16> {
  %none = torch.constant.none
  %y = torch.aten.linear %x, %w, %none : !torch.vtensor<[64,64],f16>, !torch.vtensor<[64,64],f16>, !torch.none -> !torch.vtensor<[64,64],f16>
  return %y : !torch.vtensor<[64,64],f16>
}

// -----

// f32 stays off the tensor cores.
// CHECK: llvm.nvvm.cp.async.cg
// CHECK-NOT: llvm.nvvm.mma
// CHECK: math.fma
// CHECK-NOT: llvm.nvvm.mma
// CHECK: func.func @single(
func.func @single(%x: !torch.vtensor<[64,64],f32>, %w: !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[64,64],f32> {
  %none = torch.constant.none
  %y = torch.aten.linear %x, %w, %none : !torch.vtensor<[64,64],f32>, !torch.vtensor<[64,64],f32>, !torch.none -> !torch.vtensor<[64,64],f32>
  return %y : !torch.vtensor<[64,64],f32>
}

// -----

// CHECK: cuda-tiled-kernels: kiln.matmul{{.*}}there is no kernel for f64 by f64
// CHECK: func.func @double(
// CHECK: linalg.generic
func.func @double(%x: !torch.vtensor<[64,64],f64>, %w: !torch.vtensor<[64,64],f64>) -> !torch.vtensor<[64,64],f64> {
  %y = torch.aten.mm %x, %w : !torch.vtensor<[64,64],f64>, !torch.vtensor<[64,64],f64> -> !torch.vtensor<[64,64],f64>
  return %y : !torch.vtensor<[64,64],f64>
}

// -----

// CHECK: vector.load {{.*}}alignment = 16{{.*}}vector<4xf32>
// CHECK: gpu.shuffle
// CHECK-NOT: vector.load
// CHECK: func.func @rows(
func.func @rows(%x: !torch.vtensor<[64,128],f32>) -> !torch.vtensor<[64,128],f32> {
  %axis = torch.constant.int 1
  %false = torch.constant.bool false
  %y = torch.aten._softmax %x, %axis, %false : !torch.vtensor<[64,128],f32>, !torch.int, !torch.bool -> !torch.vtensor<[64,128],f32>
  return %y : !torch.vtensor<[64,128],f32>
}

// -----

// No vector is aligned in rows of an odd length.
// CHECK-NOT: vector.load
// CHECK: func.func @odd_transpose(
// CHECK: flow.dispatch
func.func @odd_transpose(%x: !torch.vtensor<[7,9],f32>) -> !torch.vtensor<[9,7],f32> {
  %first = torch.constant.int 0
  %second = torch.constant.int 1
  %order = torch.prim.ListConstruct %second, %first : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.permute %x, %order : !torch.vtensor<[7,9],f32>, !torch.list<int> -> !torch.vtensor<[9,7],f32>
  return %y : !torch.vtensor<[9,7],f32>
}
