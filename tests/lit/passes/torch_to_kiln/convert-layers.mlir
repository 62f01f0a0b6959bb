// RUN: kiln opt %s --pass raise | filecheck %s

// CHECK: func.func @fold(
// CHECK-NOT: kiln.scatter
// CHECK: "fold"
// CHECK-NOT: kiln.scatter
// CHECK: return
func.func @fold(%x: !torch.vtensor<[1,8,9],f32>) -> !torch.vtensor<[1,2,4,4],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %4 = torch.constant.int 4
  %size = torch.prim.ListConstruct %4, %4 : (!torch.int, !torch.int) -> !torch.list<int>
  %window = torch.prim.ListConstruct %2, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %0, %0 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.col2im %x, %size, %window, %ones, %zeros, %ones : !torch.vtensor<[1,8,9],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int> -> !torch.vtensor<[1,2,4,4],f32>
  return %y : !torch.vtensor<[1,2,4,4],f32>
}

// -----

// CHECK: func.func @deformable(
// CHECK: "deform_conv2d"
// CHECK: kiln.conv
// CHECK: [1,64,2]
func.func @deformable(%x: !torch.vtensor<[1,2,5,5],f32>, %w: !torch.vtensor<[3,2,2,2],f32>, %offsets: !torch.vtensor<[1,8,4,4],f32>, %mask: !torch.vtensor<[1,4,4,4],f32>, %bias: !torch.vtensor<[3],f32>) -> !torch.vtensor<[1,3,4,4],f32> {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %yes = torch.constant.bool true
  %y = torch.operator "torch.torchvision.deform_conv2d"(%x, %w, %offsets, %mask, %bias, %1, %1, %0, %0, %1, %1, %1, %1, %yes) : (!torch.vtensor<[1,2,5,5],f32>, !torch.vtensor<[3,2,2,2],f32>, !torch.vtensor<[1,8,4,4],f32>, !torch.vtensor<[1,4,4,4],f32>, !torch.vtensor<[3],f32>, !torch.int, !torch.int, !torch.int, !torch.int, !torch.int, !torch.int, !torch.int, !torch.int, !torch.bool) -> !torch.vtensor<[1,3,4,4],f32>
  return %y : !torch.vtensor<[1,3,4,4],f32>
}

// -----

// CHECK: func.func @experts(
// CHECK: must rise from 0
// CHECK: kiln.grouped_matmul
func.func @experts(%x: !torch.vtensor<[6,8],f32>, %w: !torch.vtensor<[2,8,4],f32>, %ends: !torch.vtensor<[2],si32>) -> !torch.vtensor<[6,4],f32> {
  %none = torch.constant.none
  %y = torch.operator "torch.aten._grouped_mm"(%x, %w, %ends, %none, %none) : (!torch.vtensor<[6,8],f32>, !torch.vtensor<[2,8,4],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[6,4],f32>
  return %y : !torch.vtensor<[6,4],f32>
}

// -----

// CHECK: func.func @groups_along_k(
// CHECK-NOT: kiln.grouped_matmul
// CHECK: torch.aten._grouped_mm
func.func @groups_along_k(%x: !torch.vtensor<[6,8],f32>, %w: !torch.vtensor<[8,4],f32>, %ends: !torch.vtensor<[2],si32>) -> !torch.vtensor<[2,6,4],f32> {
  %none = torch.constant.none
  %y = torch.operator "torch.aten._grouped_mm"(%x, %w, %ends, %none, %none) : (!torch.vtensor<[6,8],f32>, !torch.vtensor<[8,4],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none) -> !torch.vtensor<[2,6,4],f32>
  return %y : !torch.vtensor<[2,6,4],f32>
}
