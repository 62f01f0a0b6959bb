// RUN: kiln opt %s --pass raise,assert-shapes | filecheck %s

// The result is no larger than the input, so one check serves both.
// CHECK: func.func @dynamic(
// CHECK: kiln.require
// CHECK: would take over 16,384 GiB
// CHECK-NOT: kiln.require
// CHECK: return
func.func @dynamic(%x: !torch.vtensor<[?,4],f32>) -> !torch.vtensor<[?,4],f32> attributes {kiln.shapes = ["s0; 4"]} {
  %y = torch.aten.neg %x {kiln.shapes = ["s0; 4"]} : !torch.vtensor<[?,4],f32> -> !torch.vtensor<[?,4],f32>
  return %y : !torch.vtensor<[?,4],f32>
}

// -----

// CHECK: func.func @static(
// CHECK-NOT: kiln.require
// CHECK: return
func.func @static(%x: !torch.vtensor<[3,4],f32>) -> !torch.vtensor<[3,4],f32> {
  %y = torch.aten.neg %x : !torch.vtensor<[3,4],f32> -> !torch.vtensor<[3,4],f32>
  return %y : !torch.vtensor<[3,4],f32>
}
