//! A disk that keeps what was written apart from what was synced, and fails when it is told to.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::store::memory::{read_at, write_at};
use crate::store::{Disk, DiskFile};

#[derive(Clone)]
enum Edit {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

impl Edit {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(offset, written) => write_at(bytes, written, *offset),
            Self::Truncate(length) => bytes.truncate(*length),
        }
    }
}

#[derive(Clone, Default)]
struct Inode {
    cached: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Edit>,
}

impl Inode {
    /// Lets any pieces of the unsynced writes reach the disk, in any order.
    fn tear(&mut self, random: &mut StdRng) {
        let (share, grain) = ([0.0, 0.5, 0.9, 1.0][random.random_range(0..4)], [7, 64, 512][random.random_range(0..3)]);
        let mut pieces = Vec::new();
        for edit in self.unsynced.drain(..) {
            match edit {
                Edit::Write(offset, bytes) => {
                    let chunks = bytes.chunks(grain).enumerate();
                    pieces.extend(chunks.map(|(index, chunk)| Edit::Write(offset + index * grain, chunk.into())));
                }
                truncation => pieces.push(truncation),
            }
        }
        if random.random() {
            pieces.shuffle(random);
        }
        pieces.iter().filter(|_| random.random_bool(share)).for_each(|piece| piece.apply(&mut self.synced));
    }
}

/// One atomic change of names: each is set to an inode, or removed.
type Naming = Vec<(String, Option<usize>)>;

fn rename(names: &mut BTreeMap<String, usize>, naming: &Naming) {
    for (name, inode) in naming {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

/// What a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Synced {
    Segment,
    Checkpoint,
    Names,
}

#[derive(Clone, Default)]
struct State {
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    unsynced_names: Vec<Naming>,
    /// How many more changes and syncs succeed, after which all fail.
    fuel: Option<u32>,
    /// The sync that fails also forgets its dirty pages, as Linux does.
    forgetful: bool,
    skipped: Option<Synced>,
    seed: u64,
}

impl State {
    fn spend(&mut self) -> io::Result<()> {
        if let Some(fuel) = &mut self.fuel {
            *fuel = fuel.checked_sub(1).ok_or_else(|| io::Error::other("the simulated disk failed"))?;
        }
        Ok(())
    }

    fn random(&mut self) -> StdRng {
        self.seed = self.seed.wrapping_add(1 << 32);
        StdRng::seed_from_u64(self.seed)
    }

    fn name(&mut self, naming: Naming) -> io::Result<()> {
        self.spend()?;
        rename(&mut self.names, &naming);
        self.unsynced_names.push(naming);
        Ok(())
    }

    fn inode(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or(ErrorKind::NotFound.into())
    }
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

impl SimulatedDisk {
    /// The `skipped` syncs succeed and do nothing, as if the broker had left them out.
    pub fn new(seed: u64, skipped: Option<Synced>) -> Self {
        Self(Arc::new(Mutex::new(State { seed, skipped, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// An independent disk in the same state.
    pub fn duplicate(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    pub fn fail_after(&self, operations: Option<u32>, forgetful: bool) {
        let mut state = self.state();
        (state.fuel, state.forgetful) = (operations, forgetful);
    }

    /// No file may be open.
    pub fn cut_power(&self) {
        let state = &mut *self.state();
        let mut random = state.random();
        for naming in state.unsynced_names.drain(..).filter(|_| random.random()) {
            rename(&mut state.synced_names, &naming);
        }
        let mut inodes = Vec::new();
        for number in state.synced_names.values_mut() {
            let inode = &mut state.inodes[*number];
            inode.tear(&mut random);
            *number = inodes.len();
            inodes.push(Inode { cached: inode.synced.clone(), ..inode.clone() });
        }
        (state.inodes, state.names) = (inodes, state.synced_names.clone());
    }

    /// Changes one synced byte.
    pub fn corrupt(&self, name: &str, offset: usize) {
        let mut state = self.state();
        let number = state.inode(name).unwrap();
        let inode = &mut state.inodes[number];
        inode.cached[offset] ^= 0x40;
        inode.synced = inode.cached.clone();
    }
}

impl Disk for SimulatedDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode: self.state().inode(name)? }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.state();
        let inode = state.inodes.len();
        state.name(vec![(name.into(), Some(inode))])?;
        state.inodes.push(Inode::default());
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        let inode = state.inode(from)?;
        state.name(vec![(from.into(), None), (to.into(), Some(inode))])
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.inode(name)?;
        state.name(vec![(name.into(), None)])
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.state();
        state.spend()?;
        if state.skipped != Some(Synced::Names) {
            (state.synced_names, state.unsynced_names) = (state.names.clone(), Vec::new());
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
}

impl SimulatedFile {
    fn edit(&self, edit: Edit) -> io::Result<()> {
        let mut state = self.disk.state();
        state.spend()?;
        let inode = &mut state.inodes[self.inode];
        edit.apply(&mut inode.cached);
        inode.unsynced.push(edit);
        Ok(())
    }
}

impl DiskFile for SimulatedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        Ok(read_at(&self.disk.state().inodes[self.inode].cached, buffer, offset))
    }

    fn write_at(&mut self, parts: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
        for part in parts.iter().filter(|part| !part.is_empty()) {
            self.edit(Edit::Write(offset as usize, part.to_vec()))?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.disk.state().inodes[self.inode].cached.len() as u64)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.edit(Edit::Truncate(length as usize))
    }

    fn sync(&mut self) -> io::Result<()> {
        let state = &mut *self.disk.state();
        let (outcome, mut random) = (state.spend(), state.random());
        let kind = state.names.iter().find(|&(_, &inode)| inode == self.inode).and_then(|(name, _)| match name {
            _ if name.ends_with(".log") => Some(Synced::Segment),
            _ => name.starts_with("checkpoint").then_some(Synced::Checkpoint),
        });
        let inode = &mut state.inodes[self.inode];
        match outcome {
            Ok(()) if kind.is_some() && kind == state.skipped => {}
            Ok(()) => inode.unsynced.drain(..).for_each(|edit| edit.apply(&mut inode.synced)),
            Err(_) if state.forgetful => inode.tear(&mut random),
            Err(_) => {}
        }
        outcome
    }
}
