#include <algorithm>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cli/adapter_flags.h"
#include "cli/devices.h"
#include "cli/flag_kinds.h"
#include "cli/foreign_flags.h"
#include "cli/layout_flags.h"
#include "cli/options.h"
#include "cli/security_flags.h"
#include "common/adapter/adapter.h"
#include "common/formats/scheme.h"

namespace anyshard {
namespace {

constexpr int kBadUsage = 2;
constexpr Range kWidths = {1, kMaxRanks + 1};
constexpr Range kTokenIds = {0, kMaxAxisUnits};

std::vector<std::string> QuantizationNames() {
  std::vector<std::string> names = Scheme::AllNames();
  names.insert(names.begin(), {"int8", "int4"});
  return names;
}

std::string AddressProblem(const std::string& address) {
  return std::string(CheckAddress(address).message());
}

bool IsSwitchedOn(const char* variable) {
  const char* const text = std::getenv(variable);
  bool on = false;
  return text != nullptr && absl::SimpleAtob(text, &on) && on;
}

class Parser {
 public:
  Parser() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", "anyshard " ANYSHARD_VERSION);
    app_.option_defaults()->multi_option_policy(
        CLI::MultiOptionPolicy::TakeLast);
    app_.get_formatter()->column_width(44);

    CLI::App& serve =
        AddComputing("serve", ServeCommand, "Serve a model from local workers");
    AddListening(serve);
    AddDataPlane(serve);
    AddProfile(serve);
    CLI::App& coordinator =
        AddComputing("coordinator", CoordinatorCommand,
                     "Serve a model from workers that are started elsewhere");
    coordinator
        .add_option("--workers", layout_.workers,
                    "Workers to wait for. Those that the layout does not use "
                    "are spares")
        ->check(Within(1, kMaxRanks));
    AddListening(coordinator);
    AddWorker();
    AddPlan();
    AddGenerate();
    AddInspectors();
    AddBench();
    AddClients();
  }

  std::variant<Options, int> Parse(std::vector<std::string> arguments) {
    try {
      if (!arguments.empty() && !absl::StartsWith(arguments.front(), "-") &&
          app_.get_subcommands([&](const CLI::App* command) {
                return command->check_name(arguments.front());
              })
              .empty()) {
        throw CLI::ValidationError(arguments.front() + " is not a command");
      }
      std::reverse(arguments.begin(), arguments.end());
      app_.parse(arguments);
      Resolve();
      return options_;
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const auto commands = app_.get_subcommands();
      std::cerr << "anyshard: " << Printable(error.what()) << "\nSee `anyshard "
                << (commands.empty() ? "" : commands.front()->get_name() + " ")
                << "--help`.\n";
      return kBadUsage;
    }
  }

 private:
  using Command = absl::Status (*)(const Options&);

  CLI::App& AddCommand(const std::string& name, Command command,
                       const std::string& help) {
    CLI::App& app = *app_.add_subcommand(name, help);
    app.callback([this, command] { options_.command = command; });
    AddChoice(app, "--log-level", options_.log.level,
              {{"debug", LogLevel::kDebug},
               {"info", LogLevel::kInfo},
               {"warning", LogLevel::kWarning},
               {"error", LogLevel::kError}},
              "Default: info");
    AddChoice(app, "--log-format", options_.log.json,
              {{"text", false}, {"json", true}}, "Default: text");
    return app;
  }

  CLI::App& AddWithModel(const std::string& name, Command command,
                         const std::string& help) {
    CLI::App& app = AddCommand(name, command, help);
    DeploymentOptions& deployment = options_.coordinator.engine.deployment;
    app.add_option("MODEL,--model,--model-path", options_.model.model,
                   "A folder or a Hugging Face id")
        ->required();
    app.add_option("--revision", options_.model.revision,
                   "Branch, tag or commit on the hub");
    AddList(
        app, "--tp,--tp-size,--tensor-parallel-size", layout_.tp, kWidths,
        "Ranks in each stage: one number, or one for each stage, such as 3,2");
    app.add_option("--pp,--pp-size,--pipeline-parallel-size", layout_.pp,
                   "Pipeline stages")
        ->check(Within(1, kMaxRanks));
    app.add_flag(
        "--enable-expert-parallel,--enable-ep-moe,!--no-enable-expert-parallel",
        deployment.expert_parallel,
        "Deal out whole experts instead of cutting each");
    AddChoice(
        app, "--dtype", deployment.float32,
        {{"auto", false},
         {"bfloat16", false},
         {"half", false},
         {"float16", false},
         {"float32", true},
         {"float", true}},
        "float32 keeps activations and KV cache in F32; all others mean auto");
    app.add_option_function<std::string>(
           "-q,--quantization",
           [&model = options_.model](const std::string& value) {
             if (value == "int8") {
               model.quantization = v1::QUANTIZATION_INT8;
             } else if (value == "int4") {
               model.quantization = v1::QUANTIZATION_INT4;
             } else {
               model.scheme = value;
             }
           },
           "int8 and int4 quantize a float checkpoint while loading. The "
           "others only confirm "
           "the scheme of a quantized one, which is found without them")
        ->transform(CLI::IsMember(QuantizationNames(), CLI::ignore_case))
        ->type_name("");
    AddChoice(app, "--load-format", options_.model.dummy_weights,
              {{"auto", false}, {"safetensors", false}, {"dummy", true}},
              "dummy makes up weights from config.json");
    app.add_option("--max-model-len,--context-length", deployment.max_model_len,
                   "Longest sequence. Default: the longest that fits")
        ->check(Within(1, kMaxPositions));
    app.add_option("--max-num-seqs,--max-running-requests",
                   deployment.max_num_seqs, "Sequences that run at once")
        ->check(Within(1, 65536))
        ->capture_default_str();
    app.add_option("--state-snapshots", deployment.state_snapshots,
                   "Copies of recurrent state that the prefix cache may keep")
        ->check(Within(0, 65536))
        ->capture_default_str();
    app.add_option("--max-num-batched-tokens,--chunked-prefill-size",
                   deployment.max_num_batched_tokens, "Tokens in one step")
        ->check(Within(1, 1 << 20))
        ->capture_default_str();
    app.add_option(
           "--memory-utilization,--gpu-memory-utilization,--mem-fraction-"
           "static",
           deployment.memory_utilization,
           "Share to use of each GPU's memory, or of the machine's free memory")
        ->check(Between(0, 1))
        ->capture_default_str();
    AddDevice(app);
    return app;
  }

  CLI::App& AddComputing(const std::string& name, Command command,
                         const std::string& help) {
    CLI::App& app = AddWithModel(name, command, help);
    EngineOptions& engine = options_.coordinator.engine;
    DeploymentOptions& deployment = engine.deployment;
    AddCpuKernels(app);
    app.add_option(
           "--threads", deployment.threads,
           "Threads of each rank. Default: ranks share their machine's cores")
        ->check(Within(1, 1024));
    AddChoice(app, "--numerics", deployment.numerics,
              {{"exact", NumericsMode::kExact}, {"fast", NumericsMode::kFast}},
              "exact gives the same bits on every layout. Default: exact on "
              "CPUs, fast on GPUs");
    app.add_flag_callback(
        "--enable-deterministic-inference",
        [&deployment] { deployment.numerics = NumericsMode::kExact; },
        "The same as --numerics exact");
    app.add_option_function<std::string>(
        "--kv-cache-memory-bytes",
        [&deployment](const std::string& text) {
          deployment.kv_cache_bytes = Bytes("--kv-cache-memory-bytes", text);
        },
        "Limit on each rank's KV cache, such as 4GiB");
    app.add_flag(
        "--enable-prefix-caching,!--no-enable-prefix-caching,!--disable-radix-"
        "cache",
        engine.prefix_caching, "On by default");
    AddSeconds(app, "--worker-timeout", engine.worker_timeout,
               "Seconds of silence after which a worker counts as lost")
        ->check(Between(1, 86400));
    return app;
  }

  void AddDevice(CLI::App& app) {
    AddChoice(app, "--device", options_.device,
              {{"auto", DeviceChoice::kAuto},
               {"cpu", DeviceChoice::kCpu},
               {"cuda", DeviceChoice::kCuda}},
              "auto, the default, takes the GPUs if it can");
    app.add_option("--ranks-per-gpu", options_.ranks_per_gpu,
                   "Lets ranks share a GPU, slowly, to try a layout")
        ->check(Within(1, 64));
  }

  void AddCpuKernels(CLI::App& app) {
    app.add_option("--cpu-kernels", options_.worker.kernels,
                   "An instruction set, such as avx2. Default: the fastest");
  }

  void AddDataPlane(CLI::App& app) {
    app.add_option("--interface", options_.worker.interface,
                   "Network interface for traffic between workers. Default: "
                   "the one towards the coordinator, or for serve the one "
                   "that other machines reach");
    app.add_option_function<std::string>(
           "--data-ports",
           [this](const std::string& text) {
             options_.worker.data_ports = PortRange("--data-ports", text);
           },
           "The TCP ports on which workers listen for each other. Default: any")
        ->type_name("FIRST-LAST");
  }

  void AddProfile(CLI::App& app) {
    ProfileOptions& profile = options_.worker.profile;
    CLI::Option* const file =
        app.add_option("--profile", profile.path,
                       "Write a timeline of each rank's kernels, collectives "
                       "and waits, for ui.perfetto.dev")
            ->check([](const std::string& path) {
              return path.empty() ? "must not be empty" : "";
            })
            ->type_name("FILE");
    app.add_option_function<std::string>(
           "--profile-limit",
           [&profile](const std::string& text) {
             profile.max_bytes = Bytes("--profile-limit", text);
             if (profile.max_bytes < kKiB)
               throw CLI::ValidationError("--profile-limit",
                                          "must be at least 1KiB");
           },
           "The size at which the timeline ends. Default: 256MiB")
        ->type_name("SIZE")
        ->needs(file);
  }

  void AddAdapterRoom(CLI::App& app, int& places, int& rank) {
    app.add_option("--max-loras,--max-loras-per-batch", places,
                   "Adapters that workers hold at once")
        ->check(Within(1, kMaxAdapters));
    app.add_option("--max-lora-rank", rank, "The largest r of any adapter")
        ->check(Within(1, kMaxAdapterRank));
  }

  void AddAdapters(CLI::App& app) {
    AdminOptions& admin = options_.coordinator.admin;
    AddRepeated(app, "--lora-modules,--lora-paths", adapters_,
                "Adapters that requests can name as their model")
        ->type_name("NAME=DIR ...");
    AddAdapterRoom(app, admin.max_loras, admin.max_lora_rank);
    app.add_option("--lora-root", admin.lora_root,
                   "Lets operators load adapters from within this folder")
        ->type_name("DIR");
    app.add_option("--weights-root", admin.weights_root,
                   "Lets operators switch to checkpoints within this folder")
        ->type_name("DIR");
    // Other servers need to be told that there will be adapters, and of what.
    app.add_flag("--enable-lora")->group("");
    app.add_option("--lora-target-modules")->group("");
  }

  // A command that computes once, on workers of its own.
  CLI::App& AddLocal(const std::string& name, Command command,
                     const std::string& help) {
    CLI::App& app = AddComputing(name, command, help);
    AddProfile(app);
    app.add_option_function<std::string>(
           "--lora",
           [&coordinator = options_.coordinator](const std::string& folder) {
             coordinator.engine.default_adapter = "--lora";
             coordinator.admin.adapters = {{"--lora", folder}};
           },
           "A PEFT LoRA adapter to apply")
        ->type_name("DIR");
    return app;
  }

  void AddListening(CLI::App& app) {
    AddAdapters(app);
    GrpcOptions& grpc = options_.coordinator.grpc;
    app.add_option("--host", grpc.host, "Address to listen on")
        ->envname("ANYSHARD_HOST")
        ->capture_default_str();
    app.add_option("--grpc-port", grpc.port,
                   "For workers and gRPC clients; 0 picks a free one")
        ->check(Within(0, 65535))
        ->capture_default_str();
    AddServerSecurity(app, options_);
    AddSeconds(app, "--recovery-timeout",
               options_.coordinator.engine.recovery_timeout,
               "Seconds that requests wait when too few workers are left")
        ->check(Between(0, 86400));
    AddSeconds(app, "--drain-timeout", options_.drain_timeout,
               "Seconds that requests have to finish after SIGTERM")
        ->check(Between(0, 86400));
    app.add_flag("--vllm-metrics", options_.coordinator.vllm_metrics,
                 "Also export the series that gateways and autoscalers read "
                 "under vLLM's names");
    app.add_option("--port", options_.http.port, "For HTTP; 0 picks a free one")
        ->check(Within(0, 65535))
        ->capture_default_str();
    AddList(app, "--allowed-origins", options_.http.allowed_origins,
            "Web pages that may call the API (CORS), or *");
    FrontendOptions& frontend = options_.coordinator.frontend;
    AddRepeated(app, "--served-model-name", frontend.model_names,
                "What clients call the model; may be repeated. Default: MODEL")
        ->delimiter(',');
    AddChoice(app, "--generation-config", options_.model_sampling_defaults,
              {{"auto", true}, {"none", false}, {"vllm", false}},
              "Whether sampling defaults come from the model, as with auto");
    app.add_option("--chat-template", frontend.chat_template,
                   "A Jinja file that replaces the model's own");
    app.add_option("--tool-call-parser", frontend.tool_call_parser,
                   "Default: detected from the chat template");
    app.add_option("--reasoning-parser", frontend.reasoning_parser,
                   "Default: detected from the chat template");
    app.add_option_function<uint64_t>(
        "--seed,--random-seed",
        [&frontend](uint64_t seed) { frontend.seed = seed; },
        "Seeds the requests that bring no seed");
    app.add_option("--max-queued-requests",
                   options_.coordinator.engine.max_queued,
                   "Sequences that may wait")
        ->check(Within(0, 1 << 24))
        ->capture_default_str();
  }

  void AddWorker() {
    CLI::App& app =
        AddCommand("worker", WorkerCommand,
                   "Run a rank for a coordinator, or one on each GPU");
    WorkerOptions& worker = options_.worker;
    app.add_option("--coordinator", worker.coordinator, "HOST:PORT")
        ->check(AddressProblem)
        ->required();
    app.add_option("--threads", worker.threads,
                   "Default: as the coordinator says")
        ->check(Within(1, 1024));
    app.add_option(
        "--name", worker.name,
        "What metrics and the status page call it. Default: the host's name");
    AddWorkerSecurity(app, options_);
    AddDataPlane(app);
    AddProfile(app);
    AddSeconds(app, "--drain-timeout", worker.drain_timeout,
               "Seconds to wait for a handover after SIGTERM")
        ->check(Between(0, 86400));
    AddDevice(app);
    AddCpuKernels(app);
    app.add_option("--gpu", gpu_,
                   "Use only this one of the visible GPUs, counting from 0")
        ->check(Within(0, kMaxRanks));
    app.add_option("--gpu-part", gpu_part_)
        ->check(Within(0, kMaxRanks))
        ->group("");
    app.add_option("--model-path", worker.model_path,
                   "This host's copy of the model, if it is not where the "
                   "coordinator's is");
    app.add_option("--parent-pid", options_.parent_pid)->group("");
  }

  void AddPlan() {
    CLI::App& app = AddWithModel(
        "plan", PlanCommand, "Show who would hold what, and whether it fits");
    DeploymentOptions& deployment = options_.coordinator.engine.deployment;
    AddAdapterRoom(app, deployment.max_loras, deployment.max_lora_rank);
    AddList(
        app, "--memory", layout_.memory,
        "For weights and KV cache: one size, or one for each worker, such as "
        "24GiB,24GiB,12GiB");
    AddList(app, "--gpu-memory", layout_.memory,
            "The same for whole GPUs, which need not be here. Default: this "
            "machine's")
        ->each([this](const std::string& /*sizes*/) {
          layout_.memory_flag = "--gpu-memory";
        })
        ->excludes("--memory");
    app.add_option("--workers", layout_.workers,
                   "How many there are, unless a list says so")
        ->check(Within(1, kMaxRanks));
    AddList(app, "--speed", layout_.speeds,
            "Weights that a worker reads in a second, or a GPU's bandwidth: "
            "one figure, or one for each, such as 80GB,80GB,20GB");
    AddList(app, "--hosts", layout_.hosts,
            "The host of each worker, such as a,a,b. Default: each has its "
            "own, and GPUs share one unless --link is given");
    app.add_option_function<std::string>(
           "--link",
           [this](const std::string& text) {
             const absl::StatusOr<v1::Link> link = ParseLink(text);
             if (!link.ok())
               throw CLI::ValidationError("--link",
                                          std::string(link.status().message()));
             options_.link = *link;
           },
           "Between hosts, one way, such as 1ms,1Gbit. Default: 2us,40Gbit, "
           "which is like shared memory")
        ->type_name("LATENCY,BANDWIDTH");
    app.add_flag("--json", options_.json, "Print JSON");
  }

  void AddGenerate() {
    CLI::App& app =
        AddLocal("generate", GenerateCommand, "Print one completion");
    v1::GenerateRequest& request = options_.request;
    app.add_option_function<std::string>(
           "--prompt",
           [&request](const std::string& text) {
             request.mutable_prompt()->set_text(text);
           },
           "Text to continue")
        ->required();
    AddSampling(app, "Default: 64, or what the context has room for",
                "Default: 0, which is greedy");
  }

  void AddSampling(CLI::App& app, const std::string& max_tokens_help,
                   const std::string& temperature_help) {
    using Params = v1::SamplingParams;
    Params& params = *options_.request.mutable_sampling();
    AddField(app, "--max-tokens", options_.request,
             &v1::GenerateRequest::set_max_tokens, max_tokens_help)
        ->check(Within(1, kMaxPositions));
    AddField(app, "--temperature", params, &Params::set_temperature,
             temperature_help)
        ->check(Between(0, 100));
    AddField(app, "--top-k", params, &Params::set_top_k,
             "Keep this many tokens; 0 keeps all");
    AddField(app, "--top-p", params, &Params::set_top_p,
             "Keep this share of the probability")
        ->check(Between(0, 1));
    AddField(app, "--min-p", params, &Params::set_min_p,
             "Drop tokens below this share of the likeliest")
        ->check(Between(0, 1));
    AddField(app, "--repetition-penalty", params,
             &Params::set_repetition_penalty, "1 has no effect");
    AddField(app, "--seed", params, &Params::set_seed,
             "Makes sampling repeatable");
  }

  void AddInspectors() {
    CLI::App& logits =
        AddLocal("logits", LogitsCommand,
                 "Write the logits of some tokens to a safetensors file");
    AddList(logits, "--token-ids", options_.token_ids, kTokenIds,
            "Such as 1,2,3")
        ->required();
    logits.add_option("--out", options_.out, "The file to write")->required();

    CLI::App& verify =
        AddLocal("verify", VerifyCommand,
                 "Check that a layout gives the same bits as another");
    AddList(verify, "--against", options_.against, kWidths,
            "Ranks in each stage of the other layout. Default: 1, or 2 for one "
            "rank");
    AddList(verify, "--token-ids", options_.token_ids, kTokenIds,
            "Default: random ones");
    verify.add_option("--tokens", options_.tokens, "How many random ones")
        ->check(Within(1, kMaxPositions))
        ->capture_default_str();
  }

  void AddBench() {
    CLI::App& app =
        AddLocal("bench", BenchCommand, "Measure prefill and decode speed");
    app.add_option("--prefill", options_.prefill,
                   "Prompt tokens of each sequence")
        ->check(Within(0, kMaxPositions / 2))
        ->capture_default_str();
    app.add_option("--decode", options_.decode,
                   "Tokens that each then generates")
        ->check(Within(0, kMaxPositions / 2))
        ->capture_default_str();
    app.add_option("--batch", options_.batch, "Sequences")
        ->check(Within(1, 4096))
        ->capture_default_str();
    app.add_flag("--json", options_.json, "Print JSON");
  }

  CLI::App& AddClient(const std::string& name, Command command,
                      const std::string& help) {
    CLI::App& app = AddCommand(name, command, help);
    app.add_option("--coordinator", options_.client.address,
                   "HOST:PORT, with the gRPC port")
        ->check(AddressProblem)
        ->capture_default_str();
    return app;
  }

  void AddClients() {
    CLI::App& chat = AddClient("chat", ChatCommand,
                               "Talk to a running server, a message a line");
    AddUserSecurity(chat, options_);
    chat.add_option("--system", options_.system,
                    "The system message. Default: the chat template's");
    AddSampling(chat, "For each answer. Default: no limit",
                "0 is greedy. Default: the model's");

    CLI::App& status = AddClient("status", StatusCommand,
                                 "Show a running server's state and workers");
    AddOperatorSecurity(status, options_);
    status.add_flag("--json", options_.json, "Print JSON");

    CLI::App& drain = AddClient("drain", DrainCommand,
                                "Have a worker hand over its work and exit");
    AddOperatorSecurity(drain, options_);
    drain
        .add_option("WORKER-ID", options_.worker_id,
                    "As `anyshard status` shows it")
        ->check([](const std::string& text) {
          uint64_t id = 0;
          return absl::SimpleAtoi(text, &id)
                     ? ""
                     : "must be a number from the worker column of `anyshard "
                       "status`";
        })
        ->required();
  }

  void ResolveSpeedsAndHosts(int workers) {
    for (const std::string& speed : layout_.speeds) {
      options_.speeds.push_back(
          Bytes("--speed", std::string(absl::StripSuffix(speed, "/s"))));
      if (options_.speeds.back() == 0)
        throw CLI::ValidationError("--speed", "must be more than zero");
    }
    if (options_.speeds.size() == 1)
      options_.speeds.assign(workers, int64_t{options_.speeds.front()});
    options_.hosts = layout_.hosts;
    if (std::count(options_.hosts.begin(), options_.hosts.end(), "") > 0)
      throw CLI::ValidationError("--hosts", "a name is empty");
    if (options_.hosts.size() == 1)
      options_.hosts.assign(workers, layout_.hosts.front());
  }

  void ResolveMemory(int workers) {
    std::vector<int64_t> sizes;
    for (const std::string& size : layout_.memory)
      sizes.push_back(Bytes(layout_.memory_flag, size));
    if (sizes.size() == 1) sizes.assign(workers, int64_t{sizes.front()});
    if (layout_.memory_flag == "--memory") {
      options_.memory = std::move(sizes);
      return;
    }
    for (const int64_t size : sizes)
      options_.gpus.push_back({.total_bytes = size, .free_bytes = size});
  }

  void ResolveDevice() {
    DeviceChoice& device = options_.device;
    const auto imply = [&device](const std::string& flag, DeviceChoice choice) {
      if (device != DeviceChoice::kAuto && device != choice)
        throw CLI::ValidationError(
            flag, "does not go with the device that other flags choose");
      device = choice;
    };
    if (!options_.worker.kernels.empty())
      imply("--cpu-kernels", DeviceChoice::kCpu);
    if (options_.ranks_per_gpu > 1)
      imply("--ranks-per-gpu", DeviceChoice::kCuda);
    if (!options_.gpus.empty()) imply("--gpu-memory", DeviceChoice::kCuda);
    if (gpu_ >= 0) {
      imply("--gpu", DeviceChoice::kCuda);
      options_.worker.gpu = {gpu_, gpu_part_, options_.ranks_per_gpu};
    } else if (options_.command == PlanCommand) {
      options_.choose_device = ChooseDeviceToPlanFor;
    } else if (options_.command != CoordinatorCommand &&
               app_.get_subcommands().front()->get_option_no_throw(
                   "--device") != nullptr) {
      options_.choose_device = ChooseDevice;
    }
  }

  void ResolveNumerics() {
    NumericsMode& numerics = options_.coordinator.engine.deployment.numerics;
    if (numerics == NumericsMode::kByDevice &&
        (options_.command == VerifyCommand ||
         IsSwitchedOn("VLLM_BATCH_INVARIANT") ||
         IsSwitchedOn("SGLANG_ENABLE_DETERMINISTIC_INFERENCE")))
      numerics = NumericsMode::kExact;
  }

  // Works out what takes several flags to say.
  void Resolve() {
    if (options_.command == CoordinatorCommand && layout_.tp.empty() &&
        layout_.pp == 0 && layout_.workers == 0)
      throw CLI::RequiredError("--workers");
    const absl::StatusOr<std::vector<int>> widths = StageWidths(layout_);
    if (!widths.ok())
      throw CLI::ValidationError(std::string(widths.status().message()));
    options_.coordinator.engine.deployment.stage_widths = *widths;
    options_.coordinator.engine.deployment.automatic =
        layout_.tp.empty() && layout_.pp == 0;
    options_.coordinator.engine.workers = WorkersIn(layout_);
    ResolveMemory(options_.workers());
    ResolveSpeedsAndHosts(options_.workers());
    ResolveDevice();
    ResolveNumerics();
    v1::SamplingParams& sampling = *options_.request.mutable_sampling();
    if (options_.command == GenerateCommand && !sampling.has_temperature())
      sampling.set_temperature(0);
    if (options_.command == CoordinatorCommand &&
        !options_.worker.kernels.empty())
      throw CLI::ValidationError("--cpu-kernels", "give it to each worker");
    for (const std::string& origin : options_.http.allowed_origins) {
      if (origin != "*" && !absl::StrContains(origin, "://")) {
        throw CLI::ValidationError(
            "--allowed-origins",
            origin + " is neither * nor an origin such as https://example.org");
      }
    }
    // Log lines would land in the middle of the completion.
    if (options_.command == GenerateCommand &&
        app_.get_subcommand("generate")->count("--log-level") == 0)
      options_.log.level = LogLevel::kWarning;
    for (const std::string& text : adapters_) {
      const absl::StatusOr<NamedAdapter> adapter = ParseNamedAdapter(text);
      if (!adapter.ok())
        throw CLI::ValidationError("--lora-modules",
                                   std::string(adapter.status().message()));
      options_.coordinator.admin.adapters.push_back(*adapter);
    }
    options_.http.host = options_.coordinator.grpc.host;
    FrontendOptions& frontend = options_.coordinator.frontend;
    if (frontend.model_names.empty())
      frontend.model_names = {options_.model.model};
    ResolveSecurity(options_);
    options_.log.process = options_.command == WorkerCommand
                               ? absl::StrCat("worker ", getpid())
                               : "anyshard";
  }

  CLI::App app_{
      "Serves one language model from any number of processes, with the same "
      "bits on every layout.",
      "anyshard"};
  Options options_;
  LayoutFlags& layout_ = options_.layout;
  int gpu_ = -1;
  int gpu_part_ = 0;
  std::vector<std::string> adapters_;
};

}  // namespace

std::variant<Options, int> ParseCommandLine(
    std::vector<std::string> arguments) {
  absl::StatusOr<std::vector<std::string>> native =
      TranslateForeignFlags(std::move(arguments));
  if (native.ok()) return Parser().Parse(*std::move(native));
  std::cerr << "anyshard: " << Printable(native.status().message()) << '\n';
  return kBadUsage;
}

}  // namespace anyshard
