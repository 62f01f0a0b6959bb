// RUN: kiln opt %s --pass fold-scales --remarks | filecheck %s

// CHECK: func.func @through_a_relu(
// CHECK: arith.constant 6.0
// CHECK: math.fma
// CHECK: arith.select
// CHECK-NOT: arith.mulf
// CHECK: return
func.func @through_a_relu(%x: !torch.vtensor<[3,2],ui8>, %w: !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %y = "kiln.matmul"(%x, %w) ({
    %a = "kiln.accumulator"() {part = 0 : i64} : () -> i32
    %f = arith.sitofp %a : i32 to f32
    %zero = arith.constant 0.0 : f32
    %three = arith.constant 3.0 : f32
    %last = arith.constant 2.0 : f32
    %scaled = arith.mulf %f, %three : f32
    %moved = arith.addf %scaled, %three : f32
    %below = arith.cmpf olt, %moved, %zero : f32
    %relu = arith.select %below, %zero, %moved : f32
    %r = arith.mulf %relu, %last : f32
    "kiln.yield"(%r) : (f32) -> ()
  }) {cancels = false, parts = 1 : i64} : (!torch.vtensor<[3,2],ui8>, !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @a_negative_factor(
// CHECK: arith.select
// CHECK: arith.mulf
// CHECK: return
func.func @a_negative_factor(%x: !torch.vtensor<[3,2],ui8>, %w: !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %y = "kiln.matmul"(%x, %w) ({
    %a = "kiln.accumulator"() {part = 0 : i64} : () -> i32
    %f = arith.sitofp %a : i32 to f32
    %zero = arith.constant 0.0 : f32
    %three = arith.constant 3.0 : f32
    %last = arith.constant -2.0 : f32
    %scaled = arith.mulf %f, %three : f32
    %moved = arith.addf %scaled, %three : f32
    %below = arith.cmpf olt, %moved, %zero : f32
    %relu = arith.select %below, %zero, %moved : f32
    %r = arith.mulf %relu, %last : f32
    "kiln.yield"(%r) : (f32) -> ()
  }) {cancels = false, parts = 1 : i64} : (!torch.vtensor<[3,2],ui8>, !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}

// -----

// CHECK: func.func @a_float_layer(
// CHECK-NOT: math.fma
// CHECK: return
func.func @a_float_layer(%x: !torch.vtensor<[3,2],f32>, %w: !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32> {
  %y = "kiln.matmul"(%x, %w) ({
    %a = "kiln.accumulator"() {part = 0 : i64} : () -> f32
    %f = arith.negf %a : f32
    %zero = arith.constant 0.0 : f32
    %three = arith.constant 3.0 : f32
    %last = arith.constant 2.0 : f32
    %scaled = arith.mulf %f, %three : f32
    %moved = arith.addf %scaled, %three : f32
    %below = arith.cmpf olt, %moved, %zero : f32
    %relu = arith.select %below, %zero, %moved : f32
    %r = arith.mulf %relu, %last : f32
    "kiln.yield"(%r) : (f32) -> ()
  }) {cancels = false, parts = 1 : i64} : (!torch.vtensor<[3,2],f32>, !torch.vtensor<[2,2],si8>) -> !torch.vtensor<[3,2],f32>
  return %y : !torch.vtensor<[3,2],f32>
}
