// RUN: kiln opt %s --verify-each --pass raise,fold,fuse | filecheck %s
// RUN: kiln opt %s --verify-each --pass raise,fold,fuse,lower-cpu | filecheck %s --check-prefix=CPU

// Ops in a body are raised and fused. Work from outside stays outside.

// CHECK: func.func @loop(
// CHECK: math.exp
// CHECK: scf.for
// CHECK-NOT: math.exp
// CHECK-NOT: math.sin
// CHECK: kiln.map
// CHECK-NOT: kiln.map
// CHECK: arith.mulf
// CHECK-NOT: kiln.map
// CHECK: math.tanh
// CHECK: scf.yield
// CPU: func.func @loop(
// CPU: flow.dispatch
// CPU: scf.for
// CPU: flow.dispatch
// CPU-NOT: flow.dispatch
// CPU: scf.yield
func.func @loop(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4,8],f32> {
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %once = torch.aten.exp %x : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
  %y = scf.for %i = %c1 to %c9 step %c1 iter_args(%h = %x) -> !torch.vtensor<[4,8],f32> {
    %unused = torch.aten.sin %once : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
    %scaled = torch.aten.mul.Tensor %h, %once : !torch.vtensor<[4,8],f32>, !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
    %next = torch.aten.tanh %scaled : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
    scf.yield %next : !torch.vtensor<[4,8],f32>
  }
  return %y : !torch.vtensor<[4,8],f32>
}

// -----

// A reader in a branch counts, so the matmul keeps its own result.

// CHECK: func.func @branch(
// CHECK: kiln.matmul
// CHECK-NOT: math.tanh
// CHECK: kiln.map
// CHECK: scf.if
// CHECK: math.exp
// CPU: func.func @branch(
func.func @branch(%x: !torch.vtensor<[4,8],f32>, %w: !torch.vtensor<[8,8],f32>) -> !torch.vtensor<[4,8],f32> {
  %true = arith.constant true
  %product = torch.aten.mm %x, %w : !torch.vtensor<[4,8],f32>, !torch.vtensor<[8,8],f32> -> !torch.vtensor<[4,8],f32>
  %squashed = torch.aten.tanh %product : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
  %y = scf.if %true -> !torch.vtensor<[4,8],f32> {
    %grown = torch.aten.exp %product : !torch.vtensor<[4,8],f32> -> !torch.vtensor<[4,8],f32>
    scf.yield %grown : !torch.vtensor<[4,8],f32>
  } else {
    scf.yield %squashed : !torch.vtensor<[4,8],f32>
  }
  return %y : !torch.vtensor<[4,8],f32>
}
