//! An OpenAI-style server on plain sockets, so that a test decides every byte and every hang-up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

#[derive(Clone)]
pub struct Request {
    /// Its place among the POSTs; the preflight's probes are the first.
    pub number: usize,
    /// Its place among the POSTs of its connection.
    pub on_connection: usize,
    /// The request line and headers, in lower case.
    pub head: String,
    pub body: Value,
}

impl Request {
    pub fn output_tokens(&self) -> u64 {
        self.body["max_tokens"].as_u64().unwrap_or(16)
    }

    /// The preflight asks for eight tokens, and tests for any other number.
    pub fn is_probe(&self) -> bool {
        self.output_tokens() == 8
    }

    /// The whole prompt; the mock takes each word for a token.
    pub fn words(&self) -> Vec<&str> {
        let messages =
            self.body["messages"].as_array().into_iter().flatten().map(|message| &message["content"]);
        messages
            .chain([&self.body["prompt"]])
            .filter_map(Value::as_str)
            .flat_map(str::split_whitespace)
            .collect()
    }
}

pub struct Wire(pub TcpStream);

impl Wire {
    /// `false` once the client has gone.
    pub fn send(&mut self, bytes: &str) -> bool {
        self.0.write_all(bytes.as_bytes()).is_ok()
    }

    pub fn json(&mut self, status: u16, body: &Value) {
        let body = body.to_string();
        self.send(&format!(
            "HTTP/1.1 {status} X\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ));
    }

    pub fn refuse(&mut self, status: u16, message: &str) {
        self.json(status, &json!({"error": {"message": message}}));
    }

    pub fn begin_stream(&mut self) {
        self.send("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n");
    }

    pub fn chunk(&mut self, text: &str) -> bool {
        self.send(&format!("{:x}\r\n{text}\r\n", text.len()))
    }

    pub fn words(&mut self, count: u64) -> bool {
        self.chunk(&"data: {\"choices\":[{\"delta\":{\"content\":\" the\"}}]}\n\n".repeat(count as usize))
    }

    pub fn end_stream(&mut self) {
        self.send("e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
    }

    /// A sound answer of the length asked for, with counts.
    pub fn answer(&mut self, request: &Request) {
        let usage =
            json!({"prompt_tokens": request.words().len(), "completion_tokens": request.output_tokens()});
        if request.body["stream"] != true {
            let text = " the".repeat(request.output_tokens() as usize);
            return self.json(200, &json!({"choices": [{"message": {"content": text}}], "usage": usage}));
        }
        self.begin_stream();
        self.words(request.output_tokens());
        self.chunk(&format!("data: {}\n\n", json!({"choices": [], "usage": usage})));
        self.end_stream();
    }

    /// Says nothing more until the client hangs up.
    pub fn hang(&mut self) {
        let _ = self.0.read(&mut [0]);
    }

    pub fn close(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Lists the model `mock`, has no other GET route unless it is given one, and hands every POST to the test.
pub struct Mock {
    pub url: String,
    posts: Arc<Mutex<Vec<Request>>>,
    heads: Arc<Mutex<Vec<String>>>,
    pages: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Mock {
    pub fn healthy() -> Self {
        Self::start(|request, wire| wire.answer(request))
    }

    /// Answers the preflight soundly.
    pub fn after_probes(handle: impl Fn(&Request, &mut Wire) + Send + Sync + 'static) -> Self {
        Self::start(
            move |request, wire| {
                if request.is_probe() { wire.answer(request) } else { handle(request, wire) }
            },
        )
    }

    pub fn start(handle: impl Fn(&Request, &mut Wire) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 4096).unwrap();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            posts: Arc::default(),
            heads: Arc::default(),
            pages: Arc::default(),
        };
        let (handle, posts, heads) = (Arc::new(handle), mock.posts.clone(), mock.heads.clone());
        let pages = mock.pages.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (handle, posts, heads, pages) =
                    (handle.clone(), posts.clone(), heads.clone(), pages.clone());
                std::thread::spawn(move || converse(Wire(stream), &*handle, &posts, &heads, &pages));
            }
        });
        mock
    }

    pub fn with_page(self, route: &str, page: Value) -> Self {
        self.pages.lock().unwrap().push((format!("get {route} "), page));
        self
    }

    /// Of every request, in lower case.
    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    /// The POSTs that were not probes.
    pub fn load(&self) -> Vec<Request> {
        self.posts.lock().unwrap().iter().filter(|request| !request.is_probe()).cloned().collect()
    }
}

fn converse(
    mut wire: Wire,
    handle: &dyn Fn(&Request, &mut Wire),
    posts: &Mutex<Vec<Request>>,
    heads: &Mutex<Vec<String>>,
    pages: &Mutex<Vec<(String, Value)>>,
) -> Option<()> {
    wire.0.set_nodelay(true).ok()?;
    let mut on_connection = 0;
    loop {
        // A client sends no request before it has the last answer, so the buffer can be dropped.
        let (mut reader, mut head) = (BufReader::new(&wire.0), String::new());
        while !head.ends_with("\r\n\r\n") {
            reader.read_line(&mut head).ok().filter(|read| *read > 0)?;
        }
        let head = head.to_lowercase();
        heads.lock().unwrap().push(head.clone());
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).ok()?;
        if head.starts_with("post ") {
            let mut request =
                Request { number: 0, on_connection, head, body: serde_json::from_slice(&body).ok()? };
            let mut posts = posts.lock().unwrap();
            request.number = posts.len();
            posts.push(request.clone());
            drop(posts);
            on_connection += 1;
            handle(&request, &mut wire);
        } else if head.lines().next()?.contains("/v1/models") {
            wire.json(200, &json!({"data": [{"id": "mock"}]}));
        } else if let Some((_, page)) =
            pages.lock().unwrap().iter().find(|(line, _)| head.replace('?', " ").starts_with(line))
        {
            wire.json(200, page);
        } else {
            wire.refuse(404, "no such route");
        }
    }
}
