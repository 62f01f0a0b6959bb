// RUN: kiln opt %s --pass raise,channels-last,fold-batch-norm --remarks | filecheck %s

// Scales are 1/2 and 2/4; shifts are -1/2 and 5 - 1.
// CHECK: func.func @convolution(
// CHECK-DAG: 1.000000e+00, 3.000000e+00
// CHECK-DAG: -5.000000e-01, 4.000000e+00
// CHECK: kiln.conv
// CHECK-NOT: kiln.batch_norm
// CHECK: return
func.func @convolution(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,2,4,4],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[1,2,4,4],f32>
}

// -----

// CHECK: func.func @transposed(
// CHECK: kiln.conv
// CHECK: transposed = true
// CHECK-NOT: kiln.batch_norm
// CHECK: return
func.func @transposed(%x: !torch.vtensor<[1,2,4,4],f32>) -> (!torch.vtensor<[1,2,4,4],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %int2 = torch.constant.int 2
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %true, %list_0_0, %int2) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[1,2,4,4],f32>
}

// -----

// CHECK: func.func @linear(
// CHECK: kiln.matmul
// CHECK-NOT: kiln.batch_norm
// CHECK: return
func.func @linear(%x: !torch.vtensor<[5,1],f32>) -> (!torch.vtensor<[5,2],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[2.0], [6.0]]> : tensor<2x1xf32>) : !torch.vtensor<[2,1],f32>
  %c = "torch.aten.linear"(%x, %w, %beta) : (!torch.vtensor<[5,1],f32>, !torch.vtensor<[2,1],f32>, !torch.vtensor<[2],f32>) -> !torch.vtensor<[5,2],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[5,2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[5,2],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[5,2],f32>
}

// -----

// CHECK: kiln.batch_norm at {{.*}}: the convolution's output has a second reader
// CHECK: func.func @second_reader(
// CHECK: kiln.batch_norm
// CHECK: return
func.func @second_reader(%x: !torch.vtensor<[1,1,4,4],f32>) -> (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[1,2,4,4],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  %r = "torch.aten.relu"(%c) : (!torch.vtensor<[1,2,4,4],f32>) -> !torch.vtensor<[1,2,4,4],f32>
  return %n, %r : !torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[1,2,4,4],f32>
}

// -----

// CHECK: its axis is not the linear's output axis
// CHECK: func.func @other_axis(
// CHECK: kiln.batch_norm
// CHECK: return
func.func @other_axis(%x: !torch.vtensor<[5,2,1],f32>) -> (!torch.vtensor<[5,2,2],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[2.0], [6.0]]> : tensor<2x1xf32>) : !torch.vtensor<[2,1],f32>
  %none = torch.constant.none
  %c = "torch.aten.linear"(%x, %w, %none) : (!torch.vtensor<[5,2,1],f32>, !torch.vtensor<[2,1],f32>, !torch.none) -> !torch.vtensor<[5,2,2],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %mean, %var, %float0_1, %float0_0) : (!torch.vtensor<[5,2,2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[5,2,2],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[5,2,2],f32>
}

// -----

// CHECK: its statistics are run-time values
// CHECK: func.func @run_time_statistics(
// CHECK: kiln.batch_norm
// CHECK: return
func.func @run_time_statistics(%x: !torch.vtensor<[1,1,4,4],f32>, %given: !torch.vtensor<[2],f32>) -> (!torch.vtensor<[1,2,4,4],f32>) {
  %mean = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %var = torch.vtensor.literal(dense<[4.0, 16.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %gamma = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %beta = torch.vtensor.literal(dense<[0.0, 5.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  %w = torch.vtensor.literal(dense<[[[[2.0]]], [[[6.0]]]]> : tensor<2x1x1x1xf32>) : !torch.vtensor<[2,1,1,1],f32>
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %c = "torch.aten.convolution"(%x, %w, %none, %list_1_1, %list_0_0, %list_1_1, %false, %list_0_0, %int1) : (!torch.vtensor<[1,1,4,4],f32>, !torch.vtensor<[2,1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int) -> !torch.vtensor<[1,2,4,4],f32>
  %float0_1 = torch.constant.float 1.000000e-01
  %float0_0 = torch.constant.float 0.000000e+00
  %n, %m, %v = torch.operator "torch.aten._native_batch_norm_legit_no_training"(%c, %gamma, %beta, %given, %var, %float0_1, %float0_0) : (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.float, !torch.float) -> (!torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>)
  return %n : !torch.vtensor<[1,2,4,4],f32>
}
