//! A small cache that forgets what has not been used for a while.

use std::borrow::Borrow;
use std::hash::Hash;
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ahash::AHashMap;

/// Bytes in each of a cache's two generations.
const GENERATION: usize = 16 << 20;

/// A map of bounded size. Entries that go unused while one generation fills are dropped.
pub struct Recent<K, V>(Mutex<Generations<K, V>>);

struct Generations<K, V> {
    young: AHashMap<K, (V, usize)>,
    old: AHashMap<K, (V, usize)>,
    young_bytes: usize,
}

impl<K: Hash + Eq, V: Clone> Recent<K, V> {
    pub fn new() -> Self {
        Self(Mutex::new(Generations { young: AHashMap::new(), old: AHashMap::new(), young_bytes: 0 }))
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let mut generations = lock(&self.0);
        if let Some((key, (value, bytes))) = generations.old.remove_entry(key) {
            generations.insert(key, value, bytes);
        }
        generations.young.get(key).map(|(value, _)| value.clone())
    }

    /// Keeps a value that, with its key, holds `bytes` on the heap.
    pub fn insert(&self, key: K, value: V, bytes: usize) {
        if bytes <= GENERATION {
            let mut generations = lock(&self.0);
            generations.old.remove(&key);
            generations.insert(key, value, bytes + size_of::<(K, V, usize)>());
        }
    }
}

impl<K: Hash + Eq, V> Generations<K, V> {
    fn insert(&mut self, key: K, value: V, bytes: usize) {
        self.young_bytes += bytes;
        if self.young_bytes > GENERATION {
            self.old = mem::take(&mut self.young);
            self.young_bytes = bytes;
        }
        self.young.insert(key, (value, bytes));
    }
}

/// Locks a cache. One request's panic leaves it usable for the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
