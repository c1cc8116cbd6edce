//! Which vector instructions are in use.

use pulp::Arch;

/// An instruction set that this CPU has. No other can be made, which is what makes the kernels safe to call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl InstructionSet {
    /// Plain Rust, which defines what the others must compute.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Lists the sets that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512Vnni, pulp::x86::V4::is_available() && is_x86_feature_detected!("avx512vnni")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, pulp::x86::V4::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c")),
            #[cfg(target_arch = "aarch64")]
            (Kind::NeonDot, std::arch::is_aarch64_feature_detected!("dotprod")),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, pulp::aarch64::Neon::is_available()),
            (Kind::Portable, true),
        ];
        kinds.into_iter().filter(|&(_, is_present)| is_present).map(|(kind, _)| Self(kind)).collect()
    }

    pub fn fastest() -> Self {
        Self::available()[0]
    }

    /// Gives the name that an operator types.
    pub fn name(self) -> &'static str {
        self.names().0
    }

    /// Gives the name as the CPU's makers write it.
    pub fn title(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni => ("avx512-vnni", "AVX-512 VNNI"),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => ("avx512", "AVX-512"),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => ("avx2", "AVX2"),
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => ("neon-dot", "NEON with dot products"),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => ("neon", "NEON"),
            Kind::Portable => ("portable", "scalar"),
        }
    }

    /// Gives the same set for code that is written with `pulp`.
    #[inline]
    pub fn arch(self) -> Arch {
        let arch = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni | Kind::Avx512 => pulp::x86::V4::try_new().map(Arch::V4),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => pulp::x86::V3::try_new().map(Arch::V3),
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot | Kind::Neon => pulp::aarch64::Neon::try_new().map(Arch::Neon),
            Kind::Portable => None,
        };
        arch.unwrap_or(Arch::Scalar)
    }

    /// Lets the compiler use this set in `work`. Only inlined code gets it, so mark all of that `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run<R>(self, work: impl FnOnce() -> R) -> R {
        self.arch().dispatch(work)
    }

    pub(crate) fn kind(self) -> Kind {
        self.0
    }
}

impl Default for InstructionSet {
    fn default() -> Self {
        Self::fastest()
    }
}

/// Makes a closure `FnOnce` only. Any other is called through a shim that the compiler may leave outside the
/// instruction set, which is a hundred times slower.
#[inline(always)]
pub fn once<R, F: FnOnce() -> R>(closure: F) -> F {
    closure
}
