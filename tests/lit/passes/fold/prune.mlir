// RUN: kiln opt %s --pass convert-norms,convert-elementwise,prune | filecheck %s

// CHECK: func.func @unused_statistics(
// CHECK: label = "layer_norm"
// CHECK-SAME: () -> !torch.vtensor<[2,4],f32>
// CHECK: return
func.func @unused_statistics(%x: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[2,4],f32>) {
  %int4 = torch.constant.int 4
  %list_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %float1eminus05 = torch.constant.float 1.000000e-05
  %y, %m, %r = "torch.aten.native_layer_norm"(%x, %list_4, %none, %none, %float1eminus05) : (!torch.vtensor<[2,4],f32>, !torch.list<int>, !torch.none, !torch.none, !torch.float) -> (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,1],f32>, !torch.vtensor<[2,1],f32>)
  return %y : !torch.vtensor<[2,4],f32>
}

// -----

// CHECK: func.func @used_statistics(
// CHECK: label = "layer_norm"
// CHECK-SAME: () -> (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,1],f32>)
// CHECK: return
func.func @used_statistics(%x: !torch.vtensor<[2,4],f32>) -> (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,1],f32>) {
  %int4 = torch.constant.int 4
  %list_4 = torch.prim.ListConstruct %int4 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %float1eminus05 = torch.constant.float 1.000000e-05
  %y, %m, %r = "torch.aten.native_layer_norm"(%x, %list_4, %none, %none, %float1eminus05) : (!torch.vtensor<[2,4],f32>, !torch.list<int>, !torch.none, !torch.none, !torch.float) -> (!torch.vtensor<[2,4],f32>, !torch.vtensor<[2,1],f32>, !torch.vtensor<[2,1],f32>)
  return %y, %r : !torch.vtensor<[2,4],f32>, !torch.vtensor<[2,1],f32>
}

// -----

// CHECK: func.func @empty(
// CHECK-NOT: kiln.map
// CHECK: return
func.func @empty(%x: !torch.vtensor<[0,4],f32>) -> (!torch.vtensor<[0,4],f32>) {
  %y = "torch.aten.relu"(%x) : (!torch.vtensor<[0,4],f32>) -> !torch.vtensor<[0,4],f32>
  return %y : !torch.vtensor<[0,4],f32>
}

// -----

// CHECK: func.func @held(
// CHECK-NEXT: return
func.func @held(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.aten.neg %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  torch.operator "torch.kiln.keep"(%y) : (!torch.vtensor<[4],f32>) -> ()
  return %x : !torch.vtensor<[4],f32>
}
