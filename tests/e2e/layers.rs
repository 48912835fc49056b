//! The client's source keeps to its five layers, and its files import each other without a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};

/// Each layer, and those that it may use besides itself.
const LAYERS: [(&str, &[&str]); 5] = [
    ("data", &[]),
    ("load", &["data"]),
    ("analysis", &["data"]),
    ("report", &["analysis", "data"]),
    ("app", &["report", "analysis", "load", "data"]),
];

/// What only some layers may name, and which.
const RESERVED: [(&str, &[&str]); 11] = [
    ("tokio", &["load", "app"]),
    ("reqwest", &["load", "app"]),
    ("hyper", &["load", "app"]),
    ("fs", &["data", "load", "app"]),
    ("indicatif", &["app"]),
    ("stdout()", &["app"]),
    ("stderr()", &["app"]),
    ("print!", &["app"]),
    ("println!", &["app"]),
    ("eprint!", &["app"]),
    ("eprintln!", &["app"]),
];

type Module = Vec<String>;

/// A path that a file names. Test code must keep to the layers, but may form a cycle.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Mention {
    within: Module,
    path: Vec<String>,
    is_test: bool,
    is_reexport: bool,
}

/// Ends the path of a `use` that brings in all of a module's names.
const GLOB: &str = "*";

#[derive(Default)]
struct Source {
    files: BTreeMap<Module, BTreeSet<Mention>>,
    /// The names that each file offers to the others.
    items: BTreeSet<(Module, String)>,
}

struct Reader<'a> {
    source: &'a mut Source,
    path: PathBuf,
    file: Module,
    within: Module,
    is_test: bool,
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    let is_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

fn offered(item: &syn::Item) -> Option<&syn::Ident> {
    let (visibility, name) = match item {
        syn::Item::Const(item) => (&item.vis, &item.ident),
        syn::Item::Enum(item) => (&item.vis, &item.ident),
        syn::Item::Fn(item) => (&item.vis, &item.sig.ident),
        syn::Item::Struct(item) => (&item.vis, &item.ident),
        syn::Item::Type(item) => (&item.vis, &item.ident),
        _ => return None,
    };
    (!matches!(visibility, syn::Visibility::Inherited)).then_some(name)
}

fn leaves(tree: &syn::UseTree) -> Vec<Vec<String>> {
    match tree {
        syn::UseTree::Path(path) => {
            leaves(&path.tree).into_iter().map(|rest| [vec![path.ident.to_string()], rest].concat()).collect()
        }
        syn::UseTree::Name(syn::UseName { ident }) | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
            vec![vec![ident.to_string()]]
        }
        syn::UseTree::Glob(_) => vec![vec![GLOB.to_owned()]],
        syn::UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
    }
}

impl Reader<'_> {
    fn mention(&mut self, path: Vec<String>, is_reexport: bool) {
        let mention = Mention { within: self.within.clone(), path, is_test: self.is_test, is_reexport };
        self.source.files.entry(self.file.clone()).or_default().insert(mention);
    }

    fn within_item(&mut self, attributes: &[syn::Attribute], visit: impl FnOnce(&mut Self)) {
        let was_test = self.is_test;
        self.is_test |= is_for_tests(attributes);
        visit(self);
        self.is_test = was_test;
    }

    fn file_of(&self, module: &syn::ItemMod) -> PathBuf {
        let named = module.attrs.iter().find_map(|attribute| {
            match &attribute.meta.require_name_value().ok()?.value {
                syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(name), .. })
                    if attribute.path().is_ident("path") =>
                {
                    Some(self.path.with_file_name(name.value()))
                }
                _ => None,
            }
        });
        let is_root = self.path.ends_with("mod.rs") || self.path.ends_with("lib.rs");
        let stem = if is_root { self.path.with_file_name("") } else { self.path.with_extension("") };
        let stem = stem.join(module.ident.to_string());
        named.or(Some(stem.with_extension("rs")).filter(|file| file.exists())).unwrap_or(stem.join("mod.rs"))
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        self.within.push(module.ident.to_string());
        self.within_item(&module.attrs, |reader| match module.content {
            Some(_) => visit::visit_item_mod(reader, module),
            None => reader.source.read(&reader.file_of(module), reader.within.clone(), reader.is_test),
        });
        self.within.pop();
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        self.within_item(&item.attrs, |reader| visit::visit_item_impl(reader, item));
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_reexport = !matches!(item.vis, syn::Visibility::Inherited);
        self.within_item(&item.attrs, |reader| {
            leaves(&item.tree).into_iter().for_each(|path| reader.mention(path, is_reexport))
        });
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone name in lower case is more likely a variable, unless it is called.
        if path.segments.len() > 1 || path.segments[0].ident.to_string().starts_with(char::is_uppercase) {
            self.mention(path.segments.iter().map(|segment| segment.ident.to_string()).collect(), false);
        }
        visit::visit_path(self, path);
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        if let syn::Expr::Path(function) = &*call.func {
            self.mention(vec![format!("{}()", function.path.segments.last().unwrap().ident)], false);
            function
                .path
                .get_ident()
                .into_iter()
                .for_each(|name| self.mention(vec![name.to_string()], false));
        }
        visit::visit_expr_call(self, call);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.mention(vec![format!("{}!", call.path.segments.last().unwrap().ident)], false);
        let arguments = syn::punctuated::Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated;
        call.parse_body_with(arguments).iter().flatten().for_each(|argument| self.visit_expr(argument));
    }
}

impl Source {
    fn read(&mut self, path: &Path, module: Module, is_test: bool) {
        let file = syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap();
        self.files.entry(module.clone()).or_default();
        self.items
            .extend(file.items.iter().filter_map(offered).map(|name| (module.clone(), name.to_string())));
        Reader { source: self, path: path.to_owned(), file: module.clone(), within: module, is_test }
            .visit_file(&file);
    }

    /// The file that defines what `path` names, through any re-exports. Absent for another crate's.
    fn resolve(&self, within: &Module, path: &[String]) -> Option<Module> {
        let (mut module, mut is_ours) = (within.clone(), false);
        for name in path {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.files.contains_key(&child) => module = child,
                _ if !is_ours => return None,
                _ => {
                    let mut mentions = self.files.get(&module).into_iter().flatten();
                    let reexport =
                        mentions.find(|mention| mention.is_reexport && mention.path.last() == Some(name));
                    return reexport
                        .and_then(|found| self.resolve(&found.within, &found.path))
                        .or(Some(module));
                }
            }
            is_ours = true;
        }
        Some(module)
    }

    /// The file from which `module` has `name` through its globs, and what those re-export.
    fn through_globs(&self, module: &Module, name: &String, is_outside: bool) -> Option<Module> {
        let child = [&module[..], std::slice::from_ref(name)].concat();
        if self.files.contains_key(&child) {
            return Some(child);
        } else if self.items.contains(&(module.clone(), name.clone())) {
            return Some(module.clone());
        }
        let mut uses = self.files[module].iter().filter(|own| !own.is_test && own.is_reexport == is_outside);
        uses.find_map(|own| match own.path.split_last()? {
            (last, from) if last == GLOB => {
                let from = self.resolve(&own.within, from).filter(|from| from != module)?;
                self.through_globs(&from, name, true)
            }
            (last, _) => self.resolve(&own.within, &own.path).filter(|_| is_outside && last == name),
        })
    }

    fn faults(&self) -> BTreeSet<String> {
        let (mut faults, mut imports) = (BTreeSet::new(), BTreeMap::<Module, BTreeSet<Module>>::new());
        for (file, mentions) in self.files.iter().filter(|(file, _)| !file.is_empty()) {
            let name = file.join("::");
            let Some((layer, below)) = LAYERS.iter().find(|(layer, _)| *layer == file[0]) else {
                faults.insert(format!("{name} is in no layer"));
                continue;
            };
            for mention in mentions {
                for (word, layers) in RESERVED.iter().filter(|_| !mention.is_test) {
                    let is_misplaced =
                        mention.path.iter().any(|part| part == word) && !layers.contains(layer);
                    faults.extend(is_misplaced.then(|| format!("{name} uses {word}")));
                }
                let used = self.resolve(&mention.within, &mention.path);
                let used = used.or_else(|| self.through_globs(file, &mention.path[0], false));
                let Some(used) = used.filter(|used| !used.is_empty()) else { continue };
                if used[0] != *layer && !below.contains(&used[0].as_str()) {
                    faults.insert(format!("{name} imports upward from {}", used.join("::")));
                } else if !mention.is_test && !mention.is_reexport && used != *file {
                    imports.entry(file.clone()).or_default().insert(used);
                }
            }
        }
        faults.extend(cycle_among(&imports));
        // Two folders can import each other although no two of their files do.
        for depth in 2..=3 {
            let mut folders = BTreeMap::<Module, BTreeSet<Module>>::new();
            for (file, used) in
                imports.iter().flat_map(|(file, all)| all.iter().map(move |used| (file, used)))
            {
                if let Some((from, to)) =
                    file.get(..depth).zip(used.get(..depth)).filter(|(from, to)| from != to)
                {
                    folders.entry(from.to_vec()).or_default().insert(to.to_vec());
                }
            }
            faults.extend(cycle_among(&folders));
        }
        faults
    }
}

/// Names each module that can reach itself.
fn cycle_among(imports: &BTreeMap<Module, BTreeSet<Module>>) -> Option<String> {
    let reaches_itself = |start: &&Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(imports.get(module).into_iter().flatten().filter(|used| seen.insert(*used)));
        }
        seen.contains(start)
    };
    let names: Vec<String> = imports.keys().filter(reaches_itself).map(|module| module.join("::")).collect();
    (!names.is_empty()).then(|| format!("in a cycle: {}", names.join(", ")))
}

fn faults_below(root: &Path) -> Vec<String> {
    let mut source = Source::default();
    source.read(&root.join("lib.rs"), Vec::new(), false);
    source.faults().into_iter().collect()
}

#[test]
fn the_client_keeps_to_its_layers_and_has_no_cycle() {
    let faults = faults_below(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn an_upward_import_a_cycle_and_a_print_are_each_named() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("load")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod data; mod load;"),
        ("data.rs", "fn f() { println!(\"{}\", crate::load::A); }"),
        ("load/mod.rs", "mod a; mod b; mod c; mod all; pub use a::A;"),
        ("load/a.rs", "use super::b::{self, B};"),
        ("load/b.rs", "use super::all::*; fn f() { g() }"),
        ("load/c.rs", "use super::A; pub fn g() {}"),
        ("load/all.rs", "pub use super::c::*;"),
    ] {
        std::fs::write(root.path().join(file), text).unwrap();
    }
    assert_eq!(
        faults_below(root.path()),
        ["data imports upward from load::a", "data uses println!", "in a cycle: load::a, load::b, load::c"]
    );
}
