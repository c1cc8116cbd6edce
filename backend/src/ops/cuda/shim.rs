//! A GPU made of `kernels/shim.cpp`, which the tests compile with `$CXX` or `c++` when they first need it.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::rc::Rc;
use std::sync::{LazyLock, Mutex};

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor, bail};
use nix::libc;

use super::{Cuda, Gpu, Launch, Product, View};

type Kernel = unsafe extern "C" fn(&Launch, *const u8, usize) -> *const c_char;

/// A library's state is global, so it runs one launch at a time.
static F16_LIBRARY: LazyLock<Mutex<usize>> = LazyLock::new(|| load("-DF16").into());
static BF16_LIBRARY: LazyLock<Mutex<usize>> = LazyLock::new(|| load("-DBF16").into());

pub struct Shim {
    pub narrow: DType,
    /// A kernel whose last row of blocks is left out.
    pub broken: Option<&'static str>,
    /// Kernels and products so far.
    pub launches: Rc<Cell<usize>>,
}

impl Shim {
    pub fn new(narrow: DType) -> Self {
        Self { narrow, broken: None, launches: Rc::default() }
    }
}

pub fn ops(narrow: DType) -> Cuda {
    Cuda::new(Shim::new(narrow), Default::default())
}

/// Gives the library's handle.
fn load(definition: &str) -> usize {
    let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    let library = folder.path().join("shim.so");
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    // A fortified `longjmp` refuses to move between stacks.
    compiler.args(["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]);
    // Otherwise the two libraries would share their inline functions and those functions' statics.
    compiler.args(["-fvisibility=hidden", definition, "-o"]).arg(&library);
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ops/cuda/kernels/shim.cpp"));
    assert!(compiler.status().expect("the CUDA kernels' tests need a C++ compiler").success());
    let path = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: loading the shim only constructs its own globals.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!handle.is_null(), "the shim does not load");
    handle as usize
}

impl Gpu for Shim {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn narrow(&self) -> DType {
        self.narrow
    }

    fn storage_address(&self, tensor: &Tensor) -> Result<u64> {
        Ok(match &*tensor.storage_and_layout().0 {
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as u64,
            _ => bail!("the shim has no {:?}", tensor.dtype()),
        })
    }

    unsafe fn allocate(&self, height: usize, width: usize, dtype: DType) -> Result<Tensor> {
        Tensor::from_vec(vec![f32::NAN; height * width], (height, width), &Device::Cpu)?.to_dtype(dtype)
    }

    unsafe fn launch(&self, kernel: &'static str, mut launch: Launch, arguments: &[u8]) -> Result<()> {
        self.launches.update(|count| count + 1);
        if self.broken == Some(kernel) {
            *launch.grid.iter_mut().rfind(|blocks| **blocks > 1).unwrap() -= 1;
        }
        let library = if self.narrow == DType::BF16 { &BF16_LIBRARY } else { &F16_LIBRARY };
        let library = library.lock().unwrap();
        let name = CString::new(format!("run_{kernel}")).unwrap();
        // SAFETY: the shim exports each kernel with this type, and a failure is a string literal.
        unsafe {
            let symbol = libc::dlsym(*library as *mut c_void, name.as_ptr());
            let run = std::mem::transmute::<*mut c_void, Option<Kernel>>(symbol).expect("no such kernel");
            match run(&launch, arguments.as_ptr(), arguments.len()).as_ref() {
                Some(failure) => bail!("{kernel}: {}", CStr::from_ptr(failure).to_string_lossy()),
                None => Ok(()),
            }
        }
    }

    /// Each output is one chain of sums, so unlike cuBLAS's it does not depend on the other rows.
    unsafe fn multiply(&self, product: &Product) -> Result<()> {
        self.launches.update(|count| count + 1);
        let Product { out, x, weights, scale, adds } = product;
        let dtype = |view: &View| if view.is_f32 == 1 { DType::F32 } else { self.narrow };
        let read = |view: &View| {
            let value_bytes = dtype(view).size_in_bytes();
            let row = |row: u32| {
                let start = view.address as usize + value_bytes * (row * view.stride) as usize;
                // SAFETY: the caller's.
                unsafe { std::slice::from_raw_parts(start as *const u8, value_bytes * view.width as usize) }
            };
            let bytes = (0..view.height).map(row).collect::<Vec<_>>().concat();
            let shape = [view.height as usize, view.width as usize];
            Tensor::from_raw_buffer(&bytes, dtype(view), &shape, &Device::Cpu)?.to_dtype(DType::F32)
        };
        let weights = read(weights)?.to_vec2::<f32>()?;
        let mut sums = Vec::new();
        for inputs in read(x)?.to_vec2::<f32>()? {
            sums.extend(
                weights.iter().map(|row| scale * row.iter().zip(&inputs).map(|(w, x)| w * x).sum::<f32>()),
            );
        }
        let mut sums = Tensor::from_vec(sums, (out.height as usize, out.width as usize), &Device::Cpu)?;
        if *adds {
            sums = (sums + read(out)?)?;
        }
        let mut bytes = Vec::new();
        sums.to_dtype(dtype(out))?.write_bytes(&mut bytes)?;
        assert_eq!(out.stride, out.width);
        // SAFETY: the caller's.
        unsafe { (out.address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}
