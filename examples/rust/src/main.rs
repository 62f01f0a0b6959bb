//! Classifies an image with a ResNet, and no Python. In this package's folder:
//!
//!     kiln compile hf:microsoft/resnet-50 -o resnet.so --input pixel_values=1x3x224x224
//!     cargo run --release photo.jpg

use image::imageops::FilterType;
use std::error::Error;
use std::ffi::{c_char, c_int, c_void, CStr};
use std::ptr::null_mut;

const KILN_F32: i32 = 1;
const RESIZED: u32 = 256;
const SIDE: u32 = 224;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// The header's `kiln_tensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    dtype: i32,
    rank: i32,
    shape: [i64; 16],
}

extern "C" {
    fn resnet_open(model: *mut *mut c_void, threads: c_int) -> *const c_char;
    fn resnet_main(model: *mut c_void, inputs: *const Tensor, outputs: *mut Tensor) -> *const c_char;
    fn resnet_close(model: *mut c_void);
}

fn check(error: *const c_char) -> Result<(), Box<dyn Error>> {
    if error.is_null() {
        return Ok(());
    }
    Err(unsafe { CStr::from_ptr(error) }.to_string_lossy().into())
}

struct ResNet(*mut c_void);

impl ResNet {
    fn open() -> Result<Self, Box<dyn Error>> {
        let mut handle = null_mut();
        check(unsafe { resnet_open(&mut handle, 0) })?;
        Ok(Self(handle))
    }

    /// The logits borrow the handle, since they last only until its next call.
    fn logits(&mut self, pixels: &[f32]) -> Result<&[f32], Box<dyn Error>> {
        assert_eq!(pixels.len(), (3 * SIDE * SIDE) as usize);
        let mut shape = [0; 16];
        shape[..4].copy_from_slice(&[1, 3, SIDE.into(), SIDE.into()]);
        let input = Tensor { data: pixels.as_ptr() as *mut c_void, dtype: KILN_F32, rank: 4, shape };
        let mut output = Tensor { data: null_mut(), dtype: 0, rank: 0, shape };
        check(unsafe { resnet_main(self.0, &input, &mut output) })?;
        Ok(unsafe { std::slice::from_raw_parts(output.data.cast(), output.shape[1] as usize) })
    }
}

impl Drop for ResNet {
    fn drop(&mut self) {
        unsafe { resnet_close(self.0) }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: classify IMAGE")?;
    let margin = (RESIZED - SIDE) / 2;
    let square = image::open(path)?.resize_to_fill(RESIZED, RESIZED, FilterType::CatmullRom);
    let image = square.crop_imm(margin, margin, SIDE, SIDE).to_rgb32f();
    let pixels: Vec<f32> = (0..3)
        .flat_map(|c| image.pixels().map(move |pixel| (pixel[c] - MEAN[c]) / DEVIATION[c]))
        .collect();

    let mut model = ResNet::open()?;
    let mut ranked: Vec<_> = model.logits(&pixels)?.iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    for (class, logit) in ranked.iter().take(5) {
        println!("class {class}: {logit:.3}");
    }
    Ok(())
}
