//! NVIDIA's management library, loaded when it is asked for, so that llmbench runs where there is no driver.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};

use libloading::Library;

use crate::data::gpu::GpuSample;

const LIBRARY: &str = "libnvidia-ml.so.1";
const SUCCESS: c_int = 0;
const CORE_SENSOR: c_uint = 0;
/// Above any one machine's.
const MOST_CARDS: c_uint = 256;
/// Of the reasons for a lowered clock: the power cap, a hardware slowdown, heat in two ways, and the power brake. The
/// others, such as idling, are no throttling.
const THROTTLING: u64 = 0x04 | 0x08 | 0x20 | 0x40 | 0x80;

type Device = *mut c_void;

/// `nvmlMemory_v2_t`.
#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

impl Default for Memory {
    fn default() -> Self {
        // A struct's version holds its size, and its number in the top byte.
        Self { version: size_of::<Self>() as c_uint | 2 << 24, total: 0, reserved: 0, free: 0, used: 0 }
    }
}

pub fn is_throttling(reasons: u64) -> bool {
    reasons & THROTTLING != 0
}

pub struct Nvml {
    library: Library,
    cards: c_uint,
}

impl Nvml {
    pub fn load() -> Result<Self, String> {
        // SAFETY: loading runs only the initialisers of the driver's own library.
        let library = unsafe { Library::new(LIBRARY) }
            .map_err(|error| format!("cannot load {LIBRARY}: {}", crate::data::text::with_causes(&error)))?;
        let mut cards = 0;
        // SAFETY: both functions have the signatures that nvml.h declares, and `cards` outlives the call.
        let status = unsafe {
            let missing = |error: libloading::Error| format!("{LIBRARY} is too old: {error}");
            let start = library.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").map_err(missing)?;
            let count = library.get::<unsafe extern "C" fn(*mut c_uint) -> c_int>("nvmlDeviceGetCount_v2");
            let count = count.map_err(missing)?;
            match start() {
                SUCCESS => count(&raw mut cards),
                failure => failure,
            }
        };
        match status {
            SUCCESS => Ok(Self { library, cards: cards.min(MOST_CARDS) }),
            code => Err(format!("NVML failed with error {code}; see whether nvidia-smi works here")),
        }
    }

    /// The cards that `is_wanted`, by their index.
    pub fn read(&self, is_wanted: impl Fn(u32) -> bool) -> BTreeMap<u32, GpuSample> {
        (0..self.cards)
            .filter(|index| is_wanted(*index))
            .filter_map(|index| Some((index, self.card(index)?)))
            .collect()
    }

    fn card(&self, index: c_uint) -> Option<GpuSample> {
        let (mut device, mut celsius): (Device, c_uint) = (std::ptr::null_mut(), 0);
        // SAFETY: each function is called with the signature that nvml.h declares, and with a handle that NVML gave. Its
        // structs for use and for memory are two `unsigned int` and three `unsigned long long`, as the arrays are,
        // and `Memory` is laid out as the second version of the latter.
        unsafe {
            type ByIndex = unsafe extern "C" fn(c_uint, *mut Device) -> c_int;
            type Temperature = unsafe extern "C" fn(Device, c_uint, *mut c_uint) -> c_int;
            if self.library.get::<ByIndex>("nvmlDeviceGetHandleByIndex_v2").ok()?(index, &raw mut device)
                != SUCCESS
            {
                return None;
            }
            let has_temperature = (self.library.get::<Temperature>("nvmlDeviceGetTemperature"))
                .is_ok_and(|temperature| temperature(device, CORE_SENSOR, &raw mut celsius) == SUCCESS);
            // The second name is the older one.
            let reasons = (self.query::<u64>("nvmlDeviceGetCurrentClocksEventReasons", device))
                .or_else(|| self.query("nvmlDeviceGetCurrentClocksThrottleReasons", device));
            let milliwatts = self.query::<c_uint>("nvmlDeviceGetPowerUsage", device);
            let millijoules = self.query::<u64>("nvmlDeviceGetTotalEnergyConsumption", device);
            // As nvidia-smi and DCGM do, leave out what the driver reserves. Drivers before 510 cannot tell it apart.
            let bytes = (self.query::<Memory>("nvmlDeviceGetMemoryInfo_v2", device))
                .map(|memory| memory.total.saturating_sub(memory.reserved).saturating_sub(memory.free))
                .or_else(|| {
                    self.query::<[u64; 3]>("nvmlDeviceGetMemoryInfo", device).map(|[_, _, used]| used)
                });
            let percents = self.query::<[c_uint; 2]>("nvmlDeviceGetUtilizationRates", device);
            Some(GpuSample {
                power_w: milliwatts.map(|power| f64::from(power) / 1e3),
                energy_j: millijoules.map(|energy| energy as f64 / 1e3),
                memory_used_mib: bytes.map(|used| (used >> 20) as f64),
                utilization: percents.map(|[kernels, _memory]| f64::from(kernels) / 100.0),
                temperature_c: has_temperature.then_some(celsius.into()),
                throttled: reasons.map(is_throttling),
                ..GpuSample::default()
            })
        }
    }

    /// `None` where the driver or the card lacks the figure.
    ///
    /// # Safety
    /// `name` must take a device and a pointer to something laid out as `T`.
    unsafe fn query<T: Default>(&self, name: &str, device: Device) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the caller vouches for the signature, and `value` outlives the call.
        let status = unsafe {
            self.library.get::<unsafe extern "C" fn(Device, *mut T) -> c_int>(name).ok()?(
                device,
                &raw mut value,
            )
        };
        (status == SUCCESS).then_some(value)
    }
}
