// Links resnet.so from this folder, where the program also finds it when it runs.
fn main() {
    let folder = env!("CARGO_MANIFEST_DIR");
    println!("cargo:rustc-link-search={folder}");
    println!("cargo:rustc-link-lib=dylib:+verbatim=resnet.so");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
}
