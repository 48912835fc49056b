//! Times each CPU kernel at SmolLM2-135M's shapes, against this machine's peaks measured in the same run.
//!
//! `cargo run --release --example peak [THREADS [bandwidth | SET]]`. With `bandwidth` it prints only the bytes a
//! second that memory gives. SET is an instruction set other than the fastest, such as `AVX2`.

use std::error::Error;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

use kernels::{Activations, Arena, BatchLayout, Cpu, Format, Heads, Isa, KvCache, Matrix, PAGE_CELLS, Write};

const LAYERS: usize = 30;
const HEADS: Heads = Heads { query: 9, key_value: 3, size: 64 };
const HIDDEN: usize = 576;
const FEED_FORWARD: usize = 1536;
const SHAPES: [(usize, usize); 4] =
    [(960, HIDDEN), (HIDDEN, HIDDEN), (2 * FEED_FORWARD, HIDDEN), (HIDDEN, FEED_FORWARD)];

/// The shortest of several runs, in seconds.
fn best_time(mut work: impl FnMut()) -> f64 {
    let (started, mut best, mut runs) = (Instant::now(), f64::MAX, 0);
    while runs < 3 || started.elapsed().as_secs_f64() < 0.3 {
        let start = Instant::now();
        work();
        best = best.min(start.elapsed().as_secs_f64());
        runs += 1;
    }
    best
}

fn on_all(threads: usize, work: impl Fn(usize) + Sync) -> f64 {
    best_time(|| {
        thread::scope(|scope| {
            (0..threads).for_each(|index| {
                drop(scope.spawn({
                    let work = &work;
                    move || work(index)
                }))
            })
        })
    })
}

/// Operations a second in f32 and in 16-bit integers, from loops that touch no memory.
#[cfg(target_arch = "x86_64")]
fn arithmetic_peaks(isa: Isa, threads: usize) -> Option<(f64, f64)> {
    const ROUNDS: usize = 10_000_000;
    macro_rules! rate {
        ($operations:expr, $($line:literal),*) => {{
            // SAFETY: the set was detected, and only registers declared as clobbered are touched.
            let time = on_all(threads, |_| unsafe {
                std::arch::asm!("vzeroall", "2:", ".irp r,0,1,2,3,4,5,6,7,8,9,10,11", $($line,)* ".endr", "dec rcx", "jnz 2b",
                    "vzeroupper", inout("rcx") ROUNDS => _, clobber_abi("C"));
            });
            (threads * ROUNDS * 12 * $operations) as f64 / time
        }};
    }
    match isa.to_string().as_str() {
        "AVX2" => Some((
            rate!(16, r"vfmadd231ps ymm\r, ymm14, ymm15"),
            rate!(32, "vpmaddwd ymm13, ymm14, ymm15", r"vpaddd ymm\r, ymm\r, ymm13"),
        )),
        "AVX-512" => Some((
            rate!(32, r"vfmadd231ps zmm\r, zmm14, zmm15"),
            rate!(64, "vpmaddwd zmm13, zmm14, zmm15", r"vpaddd zmm\r, zmm\r, zmm13"),
        )),
        "AVX-512 VNNI" => {
            Some((rate!(32, r"vfmadd231ps zmm\r, zmm14, zmm15"), rate!(64, r"vpdpwssd zmm\r, zmm14, zmm15")))
        }
        _ => None,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn arithmetic_peaks(_isa: Isa, _threads: usize) -> Option<(f64, f64)> {
    None
}

/// Bytes a second read from a buffer as large as the Q8_0 layers, so that the last-level cache helps both
/// alike. A core reads fastest with several streams at once, so the best number of them is searched for.
fn memory_peak(threads: usize) -> std::io::Result<f64> {
    let mut memory = memmap2::MmapMut::map_anon(108 << 20)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let parts: Vec<_> = memory.chunks(memory.len().div_ceil(threads)).collect();
    let read = |part: &[u8], streams: usize| {
        let (stride, mut sum) = (part.len() / streams - 64 * 5, 0u8);
        for offset in (0..stride).step_by(64) {
            (0..streams).for_each(|stream| sum ^= part[stream * stride + offset]);
        }
        black_box(sum);
    };
    const PASSES: usize = 8;
    let times = [1, 2, 4, 8]
        .map(|streams| on_all(threads, |index| (0..PASSES).for_each(|_| read(parts[index], streams))));
    Ok((PASSES * memory.len()) as f64 / times.into_iter().fold(f64::MAX, f64::min))
}

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index * 7919 % 1009) as f32 / 1009.0 - 0.5).collect()
}

/// What bounds a kernel. It indexes the peaks and their units.
#[derive(Clone, Copy)]
enum Bound {
    Float,
    Integer,
    Memory,
}

const UNITS: [&str; 3] = ["GFLOP/s", "GOP/s", "GB/s"];

/// A kernel's name, its time, its operations or bytes, and its bound.
type Timing = (String, f64, usize, Bound);

fn peaks(isa: Isa, threads: usize) -> Result<[f64; 3], Box<dyn Error>> {
    let (float, integer) = arithmetic_peaks(isa, threads)
        .ok_or("the arithmetic peaks can be measured only with AVX2 or AVX-512")?;
    Ok([float, integer, memory_peak(threads)?])
}

fn main() -> Result<(), Box<dyn Error>> {
    let threads =
        std::env::args().nth(1).map_or(Ok(thread::available_parallelism()?.get()), |text| text.parse())?;
    if std::env::args().nth(2).is_some_and(|word| word == "bandwidth") {
        println!("{:.0}", memory_peak(threads)?);
        return Ok(());
    }
    let isa = match std::env::args().nth(2) {
        Some(name) => {
            Isa::available().find(|isa| isa.to_string() == name).ok_or("this processor lacks that set")?
        }
        None => Isa::detect(),
    };
    let mut cpu = Cpu::new(threads, isa)?;
    // A peak that other work has lowered would flatter every kernel, so the best of four counts.
    let mut best = peaks(isa, threads)?;
    let mut timings = Vec::new();
    for time in [time_products, time_attention, time_rows] {
        timings.extend(time(&mut cpu)?);
        best.iter_mut().zip(peaks(isa, threads)?).for_each(|(best, peak)| *best = best.max(peak));
    }
    let [float, integer, memory] = best.map(|peak| peak / 1e9);
    println!("{cpu}. Peaks: {float:.0} GFLOP/s in f32, {integer:.0} GOP/s in i16, {memory:.0} GB/s.\n");
    println!("| kernel, all {LAYERS} layers | ms | rate | of peak |\n|---|---|---|---|");
    for (name, time, amount, bound) in timings {
        let (rate, peak, unit) = (amount as f64 / time, best[bound as usize], UNITS[bound as usize]);
        println!("| {name} | {:.1} | {:.0} {unit} | {:.0}% |", time * 1e3, rate / 1e9, 100.0 * rate / peak);
    }
    Ok(())
}

fn time_products(cpu: &mut Cpu) -> Result<Vec<Timing>, Box<dyn Error>> {
    let mut timings = Vec::new();
    let mut inputs: [Activations; 4] = Default::default();
    for format in [Format::Bf16, Format::Q8_0, Format::Q6K, Format::Q5_0, Format::Q4K] {
        // The K-quants need rows of whole blocks.
        let shapes = SHAPES.map(|(rows, columns)| match format {
            Format::Q6K | Format::Q4K if columns == HIDDEN => (rows / 4 * 3, 768),
            _ => (rows, columns),
        });
        let (mut arena, mut weights, mut bytes) = (Arena::default(), Vec::new(), 0);
        for (rows, columns) in shapes.repeat(LAYERS) {
            let size = format.matrix_bytes(rows, columns).ok_or("bad shape")?;
            let matrix = Matrix::new(format, rows, columns, vec![0x2c; size]).ok_or("bad size")?;
            bytes += size;
            weights.push(cpu.pack(&matrix, &mut arena)?);
        }
        for tokens in [1, 8, 60] {
            inputs
                .iter_mut()
                .zip(shapes)
                .for_each(|(input, (_, columns))| cpu.quantize(&values(tokens * columns), columns, input));
            let mut out = vec![0.0; tokens * 2 * FEED_FORWARD];
            let time = best_time(|| {
                for (matrix, input) in weights.iter().zip(inputs.iter().cycle()) {
                    cpu.matmul(matrix, input, Write::Replace, &mut out[..tokens * matrix.rows()]);
                }
            });
            let operations = weights.iter().map(|matrix| 2 * tokens * matrix.rows() * matrix.columns()).sum();
            let (amount, bound) =
                if tokens == 1 { (bytes, Bound::Memory) } else { (operations, Bound::Integer) };
            timings.push((format!("matmul, {format:?}, batch of {tokens}"), time, amount, bound));
        }
    }
    Ok(timings)
}

fn time_attention(cpu: &mut Cpu) -> Result<Vec<Timing>, Box<dyn Error>> {
    let mut timings = Vec::new();
    for (sequences, positions) in [(1, 0..512), (60, 95..96), (1, 2047..2048)] {
        let pages = positions.end / PAGE_CELLS;
        let (mut cache, mut filled, mut layout) =
            (KvCache::new(LAYERS, HEADS, sequences * pages)?, BatchLayout::default(), BatchLayout::default());
        for first in (0..sequences * pages).step_by(pages) {
            filled.push(0..positions.end, first as u32..(first + pages) as u32);
            layout.push(positions.clone(), first as u32..(first + pages) as u32);
        }
        let qkv = values(filled.rows() * HEADS.qkv_width());
        (0..LAYERS).for_each(|layer| cpu.store(&qkv, &filled, layer, &mut cache));
        let (qkv, mut out) =
            (&qkv[..layout.rows() * HEADS.qkv_width()], vec![0.0; layout.rows() * HEADS.query_width()]);
        let time =
            best_time(|| (0..LAYERS).for_each(|layer| cpu.attention(qkv, &layout, layer, &cache, &mut out)));
        let cells: usize = layout.positions().iter().map(|&position| position as usize + 1).sum();
        if positions.len() == 1 {
            timings.push((
                format!("attention, decode, {sequences} × {} cells", positions.end),
                time,
                cells * HEADS.cell_bytes(LAYERS),
                Bound::Memory,
            ));
        } else {
            timings.push((
                format!("attention, prefill of {}", positions.len()),
                time,
                cells * LAYERS * 4 * HEADS.query_width(),
                Bound::Float,
            ));
        }
    }
    Ok(timings)
}

fn time_rows(cpu: &mut Cpu) -> Result<Vec<Timing>, Box<dyn Error>> {
    let (rows, input) = (values(256 * 2 * FEED_FORWARD), &mut Activations::default());
    let norm = best_time(|| {
        (0..2 * LAYERS).for_each(|_| cpu.rms_norm(&rows[..256 * HIDDEN], &rows[..HIDDEN], 1e-5, input))
    });
    let swiglu = best_time(|| (0..LAYERS).for_each(|_| cpu.swiglu(&rows, FEED_FORWARD, input)));
    Ok(vec![
        ("RMSNorm, batch of 256".into(), norm, 2 * LAYERS * 256 * HIDDEN * (4 + 2), Bound::Memory),
        ("SwiGLU, batch of 256".into(), swiglu, LAYERS * 256 * FEED_FORWARD * (8 + 2), Bound::Memory),
    ])
}
