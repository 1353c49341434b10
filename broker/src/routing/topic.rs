//! Topic patterns as a trie of words, walked as a set of states so that no pattern can make it backtrack.

use std::sync::Arc;

use foldhash::HashMap;
use slotmap::{DefaultKey, SlotMap};

use super::{Binding, Bucket, Destination};

#[derive(Default)]
struct Node {
    words: HashMap<Box<[u8]>, DefaultKey>,
    star: Option<DefaultKey>,
    hash: Option<DefaultKey>,
    /// Reached by `#`, so it also takes any further word.
    absorbs: bool,
    /// The step of a walk at which it last joined the set.
    seen: u64,
    bindings: Bucket,
}

impl Node {
    fn child(&self, word: &[u8]) -> Option<DefaultKey> {
        match word {
            b"*" => self.star,
            b"#" => self.hash,
            _ => self.words.get(word).copied(),
        }
    }

    fn set_child(&mut self, word: &[u8], child: Option<DefaultKey>) {
        match (word, child) {
            (b"*", _) => self.star = child,
            (b"#", _) => self.hash = child,
            (_, Some(child)) => drop(self.words.insert(word.into(), child)),
            (_, None) => drop(self.words.remove(word)),
        }
    }

    fn is_unused(&self) -> bool {
        self.bindings.0.is_empty() && self.words.is_empty() && self.star.is_none() && self.hash.is_none()
    }
}

pub struct Trie {
    nodes: SlotMap<DefaultKey, Node>,
    root: DefaultKey,
    step: u64,
    states: [Vec<DefaultKey>; 2],
}

impl Default for Trie {
    fn default() -> Self {
        let mut nodes = SlotMap::new();
        Self { root: nodes.insert(Node::default()), nodes, step: 0, states: Default::default() }
    }
}

/// The empty key has no words.
fn words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|&byte| byte == b'.').filter(|_| !key.is_empty())
}

impl Trie {
    pub fn add(&mut self, binding: Arc<Binding>) {
        let mut node = self.root;
        for word in words(binding.key.as_bytes()) {
            node = self.nodes[node].child(word).unwrap_or_else(|| {
                let child = self.nodes.insert(Node { absorbs: word == b"#", ..Node::default() });
                self.nodes[node].set_child(word, Some(child));
                child
            });
        }
        self.nodes[node].bindings.0.push(binding);
    }

    pub fn remove(&mut self, binding: &Arc<Binding>) {
        let (mut node, mut path) = (self.root, Vec::new());
        for word in words(binding.key.as_bytes()) {
            path.push((node, word));
            node = self.nodes[node].child(word).expect("the binding was added");
        }
        self.nodes[node].bindings.remove(binding);
        while self.nodes[node].is_unused()
            && let Some((parent, word)) = path.pop()
        {
            self.nodes.remove(node);
            self.nodes[parent].set_child(word, None);
            node = parent;
        }
    }

    pub fn route(&mut self, key: &[u8], found: &mut Vec<Destination>) {
        let [mut current, mut next] = std::mem::take(&mut self.states);
        self.step += 1;
        self.enter(Some(self.root), &mut current);
        for word in words(key) {
            self.step += 1;
            for state in current.drain(..) {
                let node = &self.nodes[state];
                for reached in [node.words.get(word).copied(), node.star, node.absorbs.then_some(state)] {
                    self.enter(reached, &mut next);
                }
            }
            std::mem::swap(&mut current, &mut next);
        }
        current.drain(..).for_each(|state| self.nodes[state].bindings.route(found));
        self.states = [current, next];
    }

    /// Adds a node to the set, with every `#` below it, since `#` matches no words too.
    fn enter(&mut self, mut reached: Option<DefaultKey>, states: &mut Vec<DefaultKey>) {
        while let Some(state) = reached.filter(|&state| self.nodes[state].seen != self.step) {
            self.nodes[state].seen = self.step;
            states.push(state);
            reached = self.nodes[state].hash;
        }
    }
}
