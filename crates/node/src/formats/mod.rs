//! Pins the shape of every request, response and header that this crate sends to other nodes.
//!
//! Postcard encodes fields and variants by position, so reordering them changes what a node of another release
//! reads. `v2.txt` lists each message, followed by the types that no earlier message contains.

mod tracer;

use std::path::Path;
use std::{env, fs};

use dolerite_engine::Result;
use serde::Deserialize;

use self::tracer::Tracer;
use crate::accounts::admin_password;
use crate::cache::{self, location};
use crate::jobs::work as jobs;
use crate::placement::{self, reconciler};
use crate::routing::{Work, messages, sql};
use crate::rpc::{Request, link};
use crate::transfer::{self, import};
use crate::verify;

const ADVICE: &str = "\
A node of an earlier release must still be able to read every message. Do not reorder, remove or change a field or \
a variant. Add a request with a new tag, or append a variant, and send it only from a new cluster version on (see \
crates/cluster/src/version.rs). After such an addition, or a mere renaming, write the file again and check its diff:
    DOLERITE_WRITE_FORMATS=1 cargo test --workspace --lib formats";

#[derive(Default)]
struct Listing {
    tracer: Tracer,
    text: String,
}

impl Listing {
    fn message<T: Deserialize<'static>>(&mut self, label: &str) {
        let shape = self.tracer.trace::<T>();
        self.text += &format!("{label}: {shape}\n{}", self.tracer.new_definitions());
    }

    fn request<R: Request>(&mut self) {
        self.message::<R>(R::TAG);
        self.message::<R::Response>(&format!("{} response", R::TAG));
    }

    fn work<W: Work + Deserialize<'static>>(&mut self) {
        self.message::<W>(W::TAG);
        self.message::<W::Response>(&format!("{} response", W::TAG));
    }
}

fn describe_messages() -> String {
    let mut listing = Listing::default();
    listing.message::<link::ToServer<'_>>("header to the server");
    listing.message::<link::ToClient>("header to the client");
    listing.message::<Result<()>>("result around each response");
    listing.message::<messages::RequestHeader>("header of work");
    listing.message::<messages::Reply>("reply to work");
    listing.message::<messages::Open>(messages::Open::TAG);
    listing.message::<messages::Signal>(messages::Signal::TAG);

    listing.work::<sql::Execute<'_>>();
    listing.work::<sql::Fetch>();
    listing.work::<sql::Describe<'_>>();
    listing.work::<sql::QuerySchema<'_>>();
    listing.work::<sql::CommitImplicit>();
    listing.work::<crate::advisory::LockRequest>();
    listing.work::<cache::RunBatch<'_>>();
    listing.work::<jobs::RunCommand<'_>>();
    listing.work::<jobs::CreateTable>();
    listing.work::<jobs::AwaitJob>();

    listing.request::<messages::GetOutcome>();
    listing.request::<admin_password::SetAdminPassword>();
    listing.request::<location::CreateOwnDatabase>();
    listing.request::<location::Inspect>();
    listing.request::<placement::GetCopyStatus>();
    listing.request::<placement::CatchUp>();
    listing.request::<reconciler::StageContents>();
    listing.request::<reconciler::Reconcile>();
    listing.request::<reconciler::NextPageBatch>();
    listing.request::<reconciler::Depart>();
    listing.request::<transfer::ReadCopy>();
    listing.request::<import::StartImport>();
    listing.request::<import::ContinueImport>();
    listing.request::<import::FinishImport>();
    listing.request::<verify::Inspect>();
    listing.text
}

/// Finds the value of each `TAG` constant in the files at or under `path`.
fn tags_under(path: &Path) -> Vec<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries
            .flat_map(|it| tags_under(&it.unwrap().path()))
            .collect();
    }
    let code = fs::read_to_string(path).unwrap();
    let lines = code.lines().filter(|line| line.contains("const TAG:"));
    let tags = lines.filter_map(|line| line.split_once("= \"")?.1.strip_suffix("\";"));
    tags.map(str::to_owned).collect()
}

#[test]
fn messages_keep_the_shapes_of_cluster_version_2() {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let actual = describe_messages();
    for tag in tags_under(&sources) {
        let is_listed = actual.contains(&format!("\n{tag}: ")) || tag.starts_with("test.");
        assert!(is_listed, "add the message {tag} to `describe_messages`");
    }

    let file = sources.join("formats/v2.txt");
    if env::var_os("DOLERITE_WRITE_FORMATS").is_some() {
        fs::write(&file, &actual).unwrap();
    }
    let expected = fs::read_to_string(&file).unwrap();
    let mut pairs = expected.lines().chain([""]).zip(actual.lines().chain([""]));
    if let Some((was, is)) = pairs.find(|(was, is)| was != is) {
        panic!(
            "the messages differ from {}, first here:\n-{was}\n+{is}\n{ADVICE}",
            file.display()
        );
    }
}
